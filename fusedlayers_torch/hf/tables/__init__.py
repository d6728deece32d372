"""The families of transformers, as data. `fusedlayers/encoder/families.py` explains the fields."""
