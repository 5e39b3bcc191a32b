"""Sources of synthetic samples: parts that hold the role `generate`."""

GENERATORS = {
    "diffusion": "fedley.generators.diffusion.part:Diffusion",
    "folder": "fedley.generators.folder:Folder",
    "gaussian": "fedley.generators.gaussian:Gaussian",
    "held-out": "fedley.generators.held_out:HeldOut",
}
