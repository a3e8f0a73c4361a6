about: Z.ai's GLM. In China, https://open.bigmodel.cn/api/v1.
proof: reported
extends: generic
url: https://api.z.ai/api/v1
key_env: ZAI_API_KEY
takes_client_key: false
tool_choice: auto
models:
  glm-5.3: {context: 1048576, refuses: {parts: [input_image]}}
  glm-5.3-flash: {context: 1048576}
