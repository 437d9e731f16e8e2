"""The optimizer rules, one in each module. `optimizer.RULES` lists them in order."""
