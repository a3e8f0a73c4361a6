about: Xiaomi's MiMo. A plan has the address https://token-plan-cn.xiaomimimo.com/v1.
proof: reported
extends: generic
url: https://api.xiaomimimo.com/v1
key_env: MIMO_API_KEY
takes_client_key: false
models:
  mimo-v2.6-pro: {context: 1048576}
  mimo-v2.6-flash: {context: 1048576}
