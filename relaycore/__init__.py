"""A mitmproxy addon that keeps Codex threads alive on DeepSeek and OpenAI."""
