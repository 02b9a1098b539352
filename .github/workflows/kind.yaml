# Runs all the cluster tests on kind, the slow ones included, with both images built from the Dockerfiles.
# Set the repository variable TORCH_INDEX_URL to PyTorch's index of CPU wheels, to make the trainer's image much smaller.
name: kind
on:
  pull_request:
  workflow_call:
  push:
    branches: [main]
permissions: {contents: read}
jobs:
  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      RLHF_TEST_FOLDER: /srv/rlhf-test
      RLHF_TEST_OPERATOR_IMAGE: rlhf-operator:test
      RLHF_TEST_TRAINER_IMAGE: rlhf-trainer:test
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {environment-name: tools, create-args: prometheus, condarc: "channels: [conda-forge]"}
      - name: Prepare the machine
        run: |
          sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
          sudo install -d -m 777 "$RLHF_TEST_FOLDER"
          sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus  # for promtool
          hack/install dev
      - uses: helm/kind-action@v1
        with: {cluster_name: rlhf, config: .github/kind.yaml}
      - name: Build and load the images
        run: |
          docker build --file operator/Dockerfile --tag "$RLHF_TEST_OPERATOR_IMAGE" .
          docker build --file trainer/Dockerfile --tag "$RLHF_TEST_TRAINER_IMAGE" \
            --build-arg BASE_IMAGE=python:3.12-slim --build-arg TORCH_INDEX_URL .
          kind load docker-image --name rlhf "$RLHF_TEST_OPERATOR_IMAGE" "$RLHF_TEST_TRAINER_IMAGE"
      - name: Test
        shell: bash -el {0}
        run: KUBECONFIG=$HOME/.kube/config .venv/bin/pytest -m cluster --numprocesses=7 --dist=loadgroup
