"""A manifest's rows, to change and to save again."""

import csv


def rows_of(manifest):
    """Return each row as a dictionary, with an absolute path."""
    with manifest.open(newline="", encoding="utf-8") as file:
        return [row | {"path": str(manifest.parent / row["path"])} for row in csv.DictReader(file)]


def write_rows(path, rows):
    """Save rows as a manifest, with every column that any of them has, and return its path."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)
    return path
