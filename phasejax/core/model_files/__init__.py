"""Restates a PRISM or JANI model in the part of its language that Storm reads rightly.

Storm explores the states, but its expressions cannot be trusted: it takes mod(-4, 4) for 4, binds => as
tightly as |, rounds 0.1 down before comparing, and divides integers in three ways. So `syntax` parses every
expression, `exact` says what it means, `terms` finds a form that has that meaning in float64, and `commands`
adds the checks that only a reachable state can fail. `prism` and `jani` write the model out again.
"""
