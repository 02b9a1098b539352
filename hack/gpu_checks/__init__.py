"""The code behind `hack/gpu`, which checks the trainer on a GPU machine with no network. See docs/gpu.md."""
