"""Phrases that identify kinds of error from any upstream. A vendor's own codes are in its profile.

No list has to be complete. A match only saves requests: other errors are classified by a repeat and a control.
"""

import re


class Phrases:
    """Matches any of its patterns. They are compiled at the first error, which keeps start-up quick."""

    def __init__(self, *patterns: str) -> None:
        self._pattern = "|".join(patterns)

    def is_in(self, *texts: str) -> bool:
        return any(re.search(self._pattern, text, re.IGNORECASE) for text in texts)


MODERATION = Phrases(
    r"request (was |has been )?blocked|moderation (\w+ )?(block|flag|reject|fail|error)|^moderation\b",
    r"(content|usage|safety|cyber|bio)[ _-]?(management )?(polic|filter|system|violation|moderation|safety)",
    r"policy.violation|violat\w* (\w+ ){0,4}(polic|guideline|terms)|\bflagged\b|safety (reason|check|review)",
    r"(inappropriate|sensitive|unsafe|harmful|prohibited|disallowed|objectionable|offensive|illegal|high.risk)"
    r"[ _]?(content|information|word|material)",
    r"considered (high.risk|unsafe|harmful)|guardrail|jailbreak|\babus(e|ive)\b|terms of (service|use)",
    r"(blocked|refused|rejected|denied) (due to|for|by) (\w+'?s? ){0,3}(safety|polic|security|filter|hook|admin)",
    r"(input|output|prompt|content|response) (\w+ ){0,4}(blocked|filtered)\b",
    r"infring|hook.denied|\bdlp\b|data loss prevention|compliance",
    r"moderation_\w|^off_topic$|敏感|涉敏|内容审计|违规|审核|不合规|不安全|侵权|安全策略|策略阻止",
)
IMAGE_FILTER = Phrases(r"\bnsfw\b")
FIREWALL = Phrases(
    r"firewall|\bwaf\b|mod_?security|you have been blocked|attention required|just a moment|<html|<!doctype",
    r"unsupported.(country|region)|in your (country|region)",
    r"(country|region|territory|location) (\w+ ){0,3}not supported",
)
CIPHERTEXT = Phrases(
    r"invalid_encrypted_content|encrypted_context_invalid|Item with id 'rs_\S*' not found",
    r"encrypted (function output )?(content|continuation)|could not (be )?decrypt|decode the compaction",
)
ACCOUNT = Phrases(
    r"insufficient[ _](\w+[ _])?(quota|balance|credits?|funds)|(spend(ing)?|usage|billing)[ _](\w+[ _])?(limit|cap)",
    r"balance is too low|billing.not.active|overdue|payment required|(plan|subscription)\W(\w+ )?(limit|quota)",
    r"(used|out of|no|exhausted|more) (\w+ ){0,3}credits",
    r"(quota|credits?|balance|budget) (\w+ ){0,3}(exhausted|depleted|used up)|budget (\w+ ){0,2}exceeded",
    r"余额不足|额度不足|额度已|欠费|使用上限|套餐已",
)
ABOUT_A_QUOTA = Phrases(r"quota|balance|credit|budget|billing|\bplan\b|subscription|usage|额度|配额")
"""These do not prove that an account is spent, but they cast doubt on an error that claims to be a rate limit."""
LONG_PERIOD = Phrases(
    r"(\b|_|(?-i:(?=P)))per.?(day|week|month)",
    r"(hour|hourly|day|daily|week|weekly|month|monthly)\W(\w+ ){0,2}(limit|quota|allowance)|\b[tr]pd\b",
)
SHORT_PERIOD = Phrases(r"(\b|_|(?-i:(?=P)))per.?(min|sec)|/min\b|\b(tpm|rpm|qps|qpm)\b|concurren|并发")
FOR_THE_MOMENT = Phrases(r"unable to verify|in.flight")
"""Under a 402, these say that the account may not be spent."""
BAD_KEY = Phrases(
    r"invalid.api.key|authenticat|unauthori[sz]ed",
    r"(incorrect|invalid|missing|expired|revoked) (\w+ )?(api.?key|credential)",
    r"(api.?key|(access|bearer|auth\w*) token) (\w+ ){0,2}(invalid|not valid|expired|revoked)|token.expired",
)
CLOSED_ACCOUNT = Phrases(
    r"(account|organi[sz]ation|key|project|access) (\S+ ){0,3}"
    r"(suspended|disabled|deactivated|banned|blocked|terminated)",
    r"(suspended|disabled) (in|for) (this|your) account",
)
NOT_THERE = Phrases(
    r"previous_response_not_found|model_not_found|supported API model names|(unknown|invalid|no such) model\b",
    r"model\W{1,2}(\S+ ){0,2}(does not exist|(was |is )?not found)|deployment.?not.?found|not a valid model|模型不存在",
    r"no available channel|无可用渠道|可用渠道(失败|不存在)",
)
NO_SUCH_PATH = Phrases(
    r"^\W*(404)?\W*((page|resource|route|path|endpoint) )?not.found\W*$|^\W*$|<html|/responses|cannot post",
    r"(unknown|invalid|no such|unsupported|unrecognized) (request )?(url|route|path|endpoint)|method not allowed",
    r"(route|path|endpoint|url|file) (\S+ ){0,2}(not found|does not exist)|no (matching )?route|not.implemented",
)
WRONG_MODEL = Phrases(
    r"model.{0,60}(not (supported|available|allowed|loaded|configured)|unsupported)",
    r"(unsupported|no|unknown provider for) models?\b|(not support|no access to) (the |this )?model",
    r"不支持.{0,8}模型|模型.{0,60}未配置",
)
WRONG_PATH = Phrases(
    r"(?<![\w/.])(/?v1)?/(responses|chat/completions|messages)\b(?!/\d)",
    r"(unknown|invalid|no such|unsupported|unrecognized) (request )?(route|path|endpoint)",
)
NO_RESPONSES_API = Phrases(r"convert_request_failed|(not support\w*|unsupported) (\w+ ){0,2}responses (api|endpoint)")
RATE_LIMIT = Phrases(r"rate.?limit|too many (\w+ )?requests|throttl|slow.down|please wait|频率|限流|频繁")
LOAD = Phrases(r"overload|capacity|\bbusy\b|peak|high (demand|load|traffic)|flex.unavailable|繁忙|过载|负载|访问量")
SERVER_ERROR = Phrases(
    r"temporar|momentar|transient|(service|server|upstream|backend) (\w+ )?unavailable|\btimed? ?out\b(?!['\"`_])",
    r"deadline|crash|restart|maintenance|(internal|server|system).error",
    r"cannot be reached|unreachable|connection (\w+ )?(reset|refused|closed|error)",
)
TRY_AGAIN = Phrases(r"try (it )?again|retry|unavailable|稍后|重试")
"""Errors of every kind use these words, so they prove little."""
REFUSING = Phrases(
    r"not (\w+ ){0,2}(support|allow|permit|accept|implement|enabled|recogni)|n't (support|allow|accept)|that support",
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|invalid|\bextra\b|\bmust\b|required|missing|forbidden|disabled",
    r"too (long|large|many)|at most|only support|text.only|不支持|无效|非法",
)
REFUSING_THE_KIND = Phrases(
    r"support|unknown|unrecogni[sz]ed|unexpected|extra|additional|not (allowed|permitted|accepted|implemented)",
    r"does not match any|text.only|invalid value|is bad|不支持",
)
FAULT_OF_THE_REQUEST = Phrases(r"invalid|bad.?request|validation|unsupported|unprocessable|^4(00|13|22)$")
"""These are sought in the code or type of an error that came inside a 200."""

# In Go, a "context" that has a deadline or is cancelled is a request's lifetime.
_CONTEXT = r"context(?!.?(deadline|cancel|rate|quota|cach))"
_NO_PREPOSITION = r"(?!(while|when|during|for|in|on|with) )"
OVERFLOW = Phrases(
    rf"context[ _]length[ _]exceeded|maximum context length|exceed\w*[ _]({_NO_PREPOSITION}\w+'?s? ){{0,3}}{_CONTEXT}",
    r"context (window|size|length|limit) (\w+ ){0,2}(exceed|reached|full)|maximum (model|prompt) length",
    rf"than the (model's )?{_CONTEXT}|(fit|fits) (\w+ ){{0,3}}{_CONTEXT}|context (limit|window|length) (is|of) \d",
    r"context[ _]too[ _](large|long)|reduce the length of the messages|上下文.{0,4}(长度|窗口)",
)
LOADING = Phrases(r"(failed|unable) to (load|allocate)|(out of|insufficient|not enough) (\w+ )?memory")
"""An error about loading a model often mentions the context size, and so can look like an overflow."""
PROMPT = Phrases(
    rf"prompt(?!_cache)|\b{_CONTEXT}\b|conversation|history|\binputs?\b(?! should)|input_tokens|\bmessages\b",
    r"sequence|total tokens|输入|上下文|提示词|对话",
)
TOO_LONG = Phrases(r"too[ _](long|large|big)|length|longer|overflow|过长|超长|太长|长度")
TOKENS = Phrases(r"(?<!_)tokens?(?![a-z_])|(prompt|input|total)_tokens|jetons|токен|トークン|토큰|词元")
CONTEXT = Phrases(rf"(?<![\w.]){_CONTEXT}[eo]?\b|kontext|kontekst|contesto|контекст|コンテキスト|컨텍스트|上下文")
BYTES = Phrases(r"\bbody|payload|entity|bytes|\d ?[km]i?b\b")
PART_OF_THE_PROMPT = Phrases(
    r"image|\btools?\b|function|output|result|argument|\bnames?\b|\bids?\b(?!\W+\S*\d)|description|schema|\bitems?\b",
    r"array|\blist\b|\bfiles?\b|(?<!invalid)(?<!invalid.)parameter|field|header|many messages|\d messages|图片",
    r"\bstring\b|\bsystem\b",
)
RESERVE = Phrases(r"max_(\w+_)?tokens|completion|(output|generated|new) tokens|in the output")
