"""The package's SQL must run on SQLite 3.34, which RHEL 9 ships.

Developers' machines have later versions, so these tests read the source. To try the real library, put
conda-forge's ``sqlite=3.34`` on ``LD_LIBRARY_PATH`` and run ``tests/hub`` and ``tests/e2e``.
"""

import ast
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import sottovoce

# What ``PRAGMA function_list`` gives in 3.34.0, without the JSON functions, which were optional until 3.38.
FUNCTIONS = """
    abs avg changes char coalesce count cume_dist current_date current_time current_timestamp date datetime
    dense_rank first_value glob group_concat hex ifnull iif instr julianday lag last_insert_rowid last_value
    lead length like likelihood likely load_extension lower ltrim max min nth_value ntile nullif percent_rank
    printf quote random randomblob rank replace round row_number rtrim sqlite_compileoption_get
    sqlite_compileoption_used sqlite_log sqlite_source_id sqlite_version strftime substr substring sum time
    total total_changes trim typeof unicode unlikely upper zeroblob
"""
RECENT_FUNCTIONS = "concat concat_ws if octet_length string_agg timediff unhex unistr json_each json_tree"
LATER_SYNTAX = (
    r"\bRETURNING\b",
    r"\bON CONFLICT\s+DO UPDATE\b",  # with no conflict target
    r"\bON CONFLICT\b.*\bON CONFLICT\b",
    r"\bALTER TABLE\b.*\b(DROP|ALTER COLUMN)\b",
    r"\bMATERIALIZED\b",
    r"\)\s*(WITHOUT ROWID,\s*)?STRICT\b",
    r"\b(RIGHT|FULL)( OUTER)? JOIN\b",
    r"\bIS (NOT )?DISTINCT FROM\b",
    r"\bSELECT\b.*->",
    r"\bgroup_concat\([^()]*\bORDER BY\b",
    r"\bPRAGMA table_list\b",
    r"'(auto|subsec|ceiling|floor)'\s*\)",  # modifiers of a date
)
SQL_KEYWORD = re.compile(r"\b(SELECT|INSERT|UPDATE|DELETE|CREATE|WHERE|SET|VALUES|AND|OR|AS)\b")


def later_functions():
    with closing(sqlite3.connect(":memory:")) as database:
        built_in = {row[0] for row in database.execute("PRAGMA function_list") if row[1]}
    return (built_in | set(RECENT_FUNCTIONS.split())) - set(FUNCTIONS.split())


def strings_in(source):
    """Yield each string of a module. An f-string comes whole, with a mark for each of its fields."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "?" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def too_new(source):
    found = set()
    functions = later_functions()
    for text in strings_in(source):
        for pattern in LATER_SYNTAX:
            found.update(match[0] for match in re.finditer(pattern, text, re.DOTALL))
        if SQL_KEYWORD.search(text):
            found.update(functions & set(re.findall(r"(\w+)\(", text.lower())))
    return found


@pytest.mark.slow
def test_no_module_uses_sql_from_after_3_34():
    package = Path(sottovoce.__file__).parent
    found = {path.relative_to(package): too_new(path.read_text()) for path in package.rglob("*.py")}
    assert {path: uses for path, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        'f"{query} RETURNING label"',
        '("INSERT INTO t VALUES (1) ON CONFLICT " "DO UPDATE SET a = 1")',
        '"ALTER TABLE t DROP COLUMN a"',
        '"CREATE TABLE t (a TEXT) STRICT"',
        '"SELECT unixepoch()"',
        "\"SELECT a ->> 'b' FROM t\"",
        '"SELECT * FROM a FULL JOIN b"',
        '"UPDATE t SET a = concat(a, b)"',
    ],
)
def test_later_sql_is_noticed(source):
    assert too_new(source)
