"""Settings under which each config trains in a moment, for tests and rehearsals."""

SURF_SETTINGS = ["features.surf.words=20", "features.surf.sample=1500"]
GRID_SETTINGS = ["features.grid.words=20", "features.grid.sample=1500", "features.grid.step=16"]
TEXTURE_COLOUR_SETTINGS = ["features.texture.words=20", "features.colour.words=20"]
NETWORK_SETTINGS = [
    "dense.steps=120",
    "refiner.steps=80",
    "ranker.members=1",
    "search.candidates=40",
]
SMALL_SETTINGS = {
    "paper": SURF_SETTINGS,
    "talk": [*SURF_SETTINGS, *GRID_SETTINGS, *TEXTURE_COLOUR_SETTINGS, "structured.lattice=10"],
    "classic": [
        *NETWORK_SETTINGS,
        "data.longest=160",
        "features.gradients.words=8",
        "features.colour.words=8",
    ],
    "deep-pooled": [
        *NETWORK_SETTINGS,
        "data.longest=154",
        "search.lattice=11",
        "features.dino.dimensions=32",
    ],
}
