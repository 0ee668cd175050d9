"""Reading and validation of input data.

validation      arrays of features, targets, weights and parameters
tables          a table from any library as named columns, and matching those names
table_conversion
                tables as numeric matrices and as target arrays
column_order    named columns in the order that a `Network` was trained on
stream_sample   a sample of a stream's rows, to detect sorted chunks
labels          validation of class labels
lazy            large host arrays, converted in chunks instead of copied
dataset         validated rows, as the batches that a program takes
chunks          rows that arrive as an iterable of chunks
"""
