about: Azure OpenAI. The channel needs url=https://RESOURCE.openai.azure.com/openai/v1, and models are deployments.
proof: reported
extends: openai
url: ""
key_env: AZURE_OPENAI_API_KEY
takes_client_key: false
key_header: api-key
serves_codex_models: false
compression: []
endpoints: []
outputs_without_call: false
# Codex's namespaces, with their empty descriptions, are refused.
refuses: {tools: [namespace]}
drop: ["input[message].status", "input[reasoning].status", reasoning.context]
clamp: {reasoning.effort: [none, minimal, low, medium, high, xhigh, max]}
