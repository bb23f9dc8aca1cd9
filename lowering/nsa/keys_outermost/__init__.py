"""Selection with the keys outermost: a block stays in shared memory, and the queries that chose it stream past.

Each pair of a query and a block gives a *partial*, and a second kernel merges a query's partials in the order of its
slots. The traffic for each head does not grow as groups shrink, and a product's tiles are full at any size of group.
"""
