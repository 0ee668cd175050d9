"""The values of cells that hold numbers, dates or durations.

`numbers`, `dates` and `durations` each recognize one cell, and parse a column's distinct cells
together, because one cell can determine how the others are read. What they infer is returned as a
format, which the model keeps for prediction. Their input comes from `cells.normalize_cell`.
"""
