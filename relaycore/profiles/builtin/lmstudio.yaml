about: LM Studio.
proof: reported
extends: generic
url: http://localhost:1234/v1
takes_client_key: false
models:
  "*": {context: 32768}
