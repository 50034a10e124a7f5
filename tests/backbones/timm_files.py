"""Writes a timm network with random weights, as the Hugging Face Hub stores one."""

import json


def save_timm_network(directory, architecture):
    """Create `directory` with the network's two files, and return the network."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    network = timm.create_model(architecture).eval()
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    normalization = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.5]}
    config = {"architecture": architecture, "pretrained_cfg": normalization}
    (directory / "config.json").write_text(json.dumps(config))
    return network
