about: xAI's Grok.
proof: reported
extends: generic
url: https://api.x.ai/v1
key_env: XAI_API_KEY
takes_client_key: false
models:
  grok-4.7: {context: 500000}
  grok-4.6: {context: 500000}
