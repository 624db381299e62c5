# A tag such as v0.1.0 publishes wheels, the image and the chart.
#
# The repository variable IMAGE_REGISTRY names the OCI registry's host. For a registry that does not
# take GitHub's token, also set the variable REGISTRY_USER and the secret REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      prefix: ${{ steps.names.outputs.prefix }}
    steps:
      - uses: actions/checkout@v5
      - id: names
        env:
          REGISTRY: ${{ vars.IMAGE_REGISTRY }}
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" pyproject.toml ||
            { echo "::error::pyproject.toml is not at version $version"; exit 1; }
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "prefix=${REGISTRY:?set the variable IMAGE_REGISTRY}/${GITHUB_REPOSITORY_OWNER,,}" \
            >>"$GITHUB_OUTPUT"

  ci:
    needs: check
    uses: ./.github/workflows/ci.yaml

  wheels:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: pypa/cibuildwheel@v3.2
        env:
          # The extensions use the stable ABI, so one wheel serves every later Python.
          CIBW_BUILD: cp311-manylinux_*
          CIBW_TEST_COMMAND: >-
            python -c "import kvroute_common._hashing, kvroute_router.index._index" &&
            kvroute demo --exit
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: wheelhouse/*.whl

  publish:
    needs: [check, ci, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ needs.check.outputs.version }}
      PREFIX: ${{ needs.check.outputs.prefix }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          pattern: wheel-*
          merge-multiple: true
      - run: pipx run build --sdist

      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.IMAGE_REGISTRY }}
          username: ${{ vars.REGISTRY_USER || github.actor }}
          password: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          tags: ${{ env.PREFIX }}/kvroute:${{ env.VERSION }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
          push: true

      - uses: azure/setup-helm@v4
      - name: Publish a chart that names this image
        run: |
          yq --inplace '.image.repository = strenv(PREFIX) + "/kvroute" | .image.tag = strenv(VERSION)' \
            charts/kvroute/values.yaml
          helm package charts/kvroute --version "$VERSION" --app-version "$VERSION" --destination dist
          helm push "dist/kvroute-$VERSION.tgz" "oci://$PREFIX/charts"

      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
