"""Which backend runs each operator, and why.

`choice` reads the settings into `requests` and opens the `backends`; `placer` or `scheduler` makes a
`decision` for each node. Those two load the operators, so a warm start imports neither.
"""
