about: llama.cpp's llama-server, with no image projector.
proof: run
extends: generic
url: http://localhost:8080/v1
takes_client_key: false
reads: {parts: [input_text]}
models:
  "*": {context: 32768}
