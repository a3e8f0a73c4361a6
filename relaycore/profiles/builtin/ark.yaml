about: Volcengine Ark. Plans end in /api/coding/v3 or /api/plan/v3.
proof: reported
extends: generic
url: https://ark.cn-beijing.volces.com/api/v3
key_env: ARK_API_KEY
takes_client_key: false
set:
  input[].status: completed
# The Coding Plan refuses reasoning that is sent back.
refuses: {items: [reasoning]}
clamp: {reasoning.effort: [low, medium, high]}
models:
  doubao-seed-2-1-pro-260915: {context: 1024000}
  ark-code-latest: {context: 256000}
