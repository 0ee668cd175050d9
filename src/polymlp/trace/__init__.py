"""The compiler's front end and middle end. It has no knowledge of networks or devices.

Front end, which turns a Python function into a graph:

ops               the table of all operations, and the attribute types of their nodes
graph             nodes, operands and shapes
view              a node, with the axes of a transposed or broadcast array
indexing          slices, takes, concatenations and scatter-adds of views
tracer            the array type that adds a node for each operation that is applied to it
namespace         the `xp` that a function receives while it is traced
vectorization     maps a traced function over a leading axis
program           traces a step or a call, and caches the code that is generated for it

Middle end, which the code generators share:

passes            graph rewriting
fusion            groups nodes into kernels, and orders the kernels
scheduling        tasks, and their grouping into phases between barriers
memory_planning   buffers, live ranges and first-fit allocation
evaluation        emits a kernel's expressions, with common subexpression elimination
arguments         the layout of the argument block that generated code reads
replication       adds the replica axis to that block
"""
