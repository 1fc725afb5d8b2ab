name: Container

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          docker build --tag parkdx .
          test "$(docker image inspect --format '{{.Size}}' parkdx)" -lt 1500000000
      - name: Run the demo, and one patient from read-only input
        run: |
          mkdir -m 777 results
          confined() {
            docker run --rm --user 65534:65534 --read-only --network none \
              --tmpfs /tmp:size=64m --volume "$PWD/results:/results" "$@"
          }
          confined --entrypoint parkdx-demo parkdx /results/demo
          patient=$(awk -F '\t' '$2 == "n/a" { print $1; exit }' results/demo/bids/participants.tsv)
          app() {
            confined --volume "$PWD/results/demo/bids:/data:ro" parkdx /data /results/new "$@" \
              --participant-label "$patient"
          }
          app participant
          app group --model /results/demo/out/group/multimodal/PD-vs-MSA-vs-PSP/model
      # With no registry named, these go to Docker Hub, where BIDS Apps are published.
      - name: Publish
        if: startsWith(github.ref, 'refs/tags/v')
        env:
          USERNAME: ${{ secrets.DOCKER_USERNAME }}
          TOKEN: ${{ secrets.DOCKER_TOKEN }}
        run: |
          image="$USERNAME/parkdx:${GITHUB_REF_NAME#v}"
          echo "$TOKEN" | docker login --username "$USERNAME" --password-stdin
          docker tag parkdx "$image"
          docker push "$image"
