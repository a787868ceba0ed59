"""A sharded lookup and its backward pass.

Tables whose rows travel alike share a *channel*. A channel sends ids to the tables' owners, and
gets rows back: pooled ones in `bags.py`, and one for each distinct id in `rows.py`. `assembly.py`
sums the rows of all the channels of one width into the bags, and `outputs.py` lays those out.
`pipeline.py` runs the steps in order, and `nodes.py` puts them into autograd's graph.
"""
