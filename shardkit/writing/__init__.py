"""Write a dataset. `api.write` makes a `plan`, and `execute` carries it out; start reading there."""
