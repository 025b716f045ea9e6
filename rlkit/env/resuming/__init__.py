"""Saves an env's state and loads it again: by value, by the env's own hooks, or by a replay.

`inventory` lists a new env's objects, `changes` saves how they differ later, in the encoding of
`values`; `bytecode` and `reach` read the env's code for state that lies outside its attributes.
"""
