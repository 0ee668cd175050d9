"""The file format's keys. Nothing in a file is derived from a class or attribute name.

`network`, `mlp` and `tabular` have `RECORDS`, by the `kind` in the file, and `MIGRATIONS`, by the
`kind` in format 1. `layers` and `custom` have the keys of a network's parts.
"""

from polymlp.io.schema import mlp, network, tabular

RECORDS = network.RECORDS | mlp.RECORDS | tabular.RECORDS
MIGRATIONS = network.MIGRATIONS | mlp.MIGRATIONS | tabular.MIGRATIONS
KINDS_BY_CLASS_PATH = {record.class_path: kind for kind, record in RECORDS.items()}
