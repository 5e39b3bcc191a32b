"""Tables of SMILES and assay outcomes. RDKit is loaded only to read a file that is not in the cache."""
