about: vLLM.
proof: read
extends: generic
url: http://localhost:8000/v1
takes_client_key: false
models:
  "*": {context: 32768}
