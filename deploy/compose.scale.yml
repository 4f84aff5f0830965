# For check-scale.sh: the tiny MiMo checkpoint in place of a download, and a load generator.

x-tiny: &tiny
  env_file: !reset []
  environment:
    EPD_MODEL: /model
    OMP_NUM_THREADS: "1"
  volumes:
    - ./tests/data/mimo-v2.5-tiny/checkpoint:/model:ro
  dns: 127.0.0.1  # no name outside the stack is looked up

services:
  encoder: *tiny
  llm: *tiny

  load:
    profiles: [load]
    build:
      context: .
      args: [BASE_IMAGE, APT_PACKAGES, PIP_EXTRA_INDEX_URL, TORCH_VERSION]
    command: >-
      bench --url=http://llm:8000 --num-prompts=3000 --request-rate=4 --mix=text:1,image:5,video:1,audio:1
      --input-len=8 --output-len=4 --image-size=128x128 --video-size=96x64 --media-seconds=2
