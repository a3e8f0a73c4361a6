about: MiniMax. In China, https://api.minimaxi.com/v1.
proof: reported
extends: generic
url: https://api.minimax.io/v1
key_env: MINIMAX_API_KEY
takes_client_key: false
models:
  MiniMax-M3: {context: 1000000}
  MiniMax-M3.1-Flash: {context: 1000000}
