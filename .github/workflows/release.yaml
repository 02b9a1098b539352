# Runs on a tag vX.Y.Z. It pushes both images and the chart to the registry, and attaches the wheel and the chart to a
# GitHub release. It needs the variable REGISTRY (host/path) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions: {contents: read}
env:
  REGISTRY: ${{ vars.REGISTRY }}
jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag matches the versions of the package and the chart
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
          grep -qxF "version: ${GITHUB_REF_NAME#v}" charts/rlhf-operator/Chart.yaml
          grep -qxF "appVersion: ${GITHUB_REF_NAME#v}" charts/rlhf-operator/Chart.yaml
      - run: hack/test

  cluster:
    uses: ./.github/workflows/kind.yaml

  images:
    needs: [test, cluster]
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        part: [operator, trainer]
    steps:
      - uses: actions/checkout@v4
      - name: Free disk space for the CUDA image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - name: Build and push
        env:
          PART: ${{ matrix.part }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image=${REGISTRY:?set the variable REGISTRY}/rlhf-$PART:${GITHUB_REF_NAME#v}
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker build --file "$PART/Dockerfile" --tag "$image" .
          docker push "$image"

  chart-and-wheel:
    needs: images
    runs-on: ubuntu-24.04
    permissions: {contents: write}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Build
        run: |
          pipx run build --wheel
          sed -i "s|^imageRegistry: .*|imageRegistry: $REGISTRY|" charts/rlhf-operator/values.yaml
          helm package charts/rlhf-operator --destination dist
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm push dist/*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
