"""How many values each feature of a molecular graph takes, in OGB's order. Readers and models both rest on these."""

#: Element, chirality, degree, charge, hydrogens, radical electrons, hybridisation, aromatic, in a ring.
ATOM_FEATURES = (119, 5, 12, 12, 10, 6, 6, 2, 2)
#: Type, stereo, conjugated.
BOND_FEATURES = (5, 6, 2)
