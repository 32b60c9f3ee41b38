"""The device's link to its hub. Everything it stores is under ``link/`` in the state folder.

A device keeps these under ``link/``, each with a version and a checksum, beside python-tuf's own ``tuf/``:

- ``enrolment.json``: the hub's address, authority and signing root; the label; the consent and its time; a
  hash of the invitation; the key and certificate.
- ``consent.json``: from when flags and trends are shared, once either was changed. If it is damaged, nothing
  is.
- ``shelf.json``, ``held.json``: which files in ``models/`` may run; the one in use and the one before.
- ``contact.json``: the last contact and errors, for ``edge status``.
"""
