about: Moonshot's Kimi. A coding plan has the address https://api.kimi.com/coding/v1.
proof: read
extends: generic
url: https://api.moonshot.ai/v1
key_env: [KIMI_API_KEY, MOONSHOT_API_KEY]
takes_client_key: false
models:
  kimi-k3.1-pro: {context: 1048576}
  kimi-k3: {context: 1048576}
