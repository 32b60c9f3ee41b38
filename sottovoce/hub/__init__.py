"""The hub: a clinic's server for devices and staff. It has three layers.

- The records, which hold all the SQL and return typed values: ``database``, ``schema``, ``accounts``,
  ``audit``, ``channels``, ``flags``, ``invitations``, ``releases``, ``reports``, ``repository``, ``wards``
  and ``wearers``.
- Their readers: ``alerts``, ``export``, ``overview`` and ``timeline``.
- The servers: ``service`` for devices and ``web`` for staff, which ``serving`` runs.
"""
