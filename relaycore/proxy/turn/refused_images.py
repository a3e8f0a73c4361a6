"""Find the image that an upstream refuses, when it may well take others.

All images are withheld only if a control with harmless ones is refused too. Otherwise as few as possible are.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from math import ceil

from relaycore.core.repair.images import image_id
from relaycore.core.wire.incremental import index_of
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, input_items
from relaycore.proxy.healing import fallbacks
from relaycore.proxy.healing.remedy import ON_A_GUESS, Remedies, Remedy
from relaycore.proxy.healing.remedy_search import Resend, TryRemedies
from relaycore.proxy.turn.policy import (
    ControlResult,
    ControlSample,
    PastAttempt,
    RetryContext,
    SendControl,
    Step,
    at_last_target,
)

_KEPT_FOR_OTHER_FAULTS = 2
_MOST_SAMPLE_IMAGES = 16
_GREY_SQUARE = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAATUlEQVR42u3PQQ0AAAgEIDX5RTeFDzdoQCepz6aeExAQEBAQEBAQ"
    "EBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQELi3oiwCAJt186UAAAAASUVORK5CYII="
)
_OTHER_FORMS = (
    Remedy({"select": ["png-or-jpeg"], "refuses": {"output_parts": ["input_image"]}}, fallbacks.PLAIN_IMAGES),
    Remedy({"limits": {"image_side": 1024, "image_bytes": 500_000}}, fallbacks.SMALL_IMAGES),
)


def with_image_trials(
    steps: list[Step], attempts: Sequence[PastAttempt], room: int, context: RetryContext
) -> list[Step]:
    """Insert steps that look for the refused image into the policy's steps. `room` is how many requests are left."""
    last, here, control = attempts[-1], at_last_target(attempts), context.image_control
    if not (sample := image_sample(here[0].sent)) or control is ControlResult.REFUSED_ALIKE:
        return steps
    images, new = _suspects(here[0])
    was_accepted = context.accepted is not None
    # If the error names nothing, first suspect the images that the upstream has not seen before.
    unseen = new if was_accepted else images
    goes_first = bool(unseen) and context.control is ControlResult.PASSED and last.status < 500
    amends = (step for step in steps if isinstance(step, TryRemedies))
    trigger = next((one for one in amends if _withholds_images(one) or (goes_first and _is_blind(one))), None)
    if trigger is None or not images:
        return steps

    fault = trigger.remedies[-1].tried_for
    kept = tuple(one for one in trigger.remedies if one.tried_for != fault)
    suspects = images if _withholds_images(trigger) else unseen
    own: list[Step]
    if control is None:
        own = [SendControl(sample=sample)]
    elif control is ControlResult.PASSED and context.is_control_newest and room > 1:
        own = [Resend(kept)]  # The control may have passed because the errors have ended.
    else:
        if _is_blind(trigger) and not was_accepted:
            room -= _KEPT_FOR_OTHER_FAULTS
        trials = [*(_OTHER_FORMS if room > len(_OTHER_FORMS) else ()), *_trials(suspects, new, here, room)]
        own = [TryRemedies((*kept, one._replace(tried_for=fault)), ON_A_GUESS) for one in trials]

    position = steps.index(trigger)
    if len(here) > 1:  # The resend after the control replaces the policy's own resend.
        position = next((index for index, one in enumerate(steps[:position]) if isinstance(one, Resend)), position)
    rest = [
        one._replace(remedies=_narrowed(one.remedies, images)) if isinstance(one, TryRemedies) else one
        for one in steps[position:]
    ]
    return [*steps[:position], *own, *rest]


def image_sample(body: Json) -> ControlSample | None:
    """Return harmless images like the request's in number and `detail`, since either may be what is refused."""
    if not (images := index_of(input_items(body)).image_parts()):
        return None
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{_GREY_SQUARE}"}
    if is_plain(images[-1].get("detail")):
        part["detail"] = images[-1]["detail"]
    count = min(len(images), _MOST_SAMPLE_IMAGES)
    return ControlSample("image" if count == 1 else f"{count} images", (part,) * count)


def is_plain(value: object) -> bool:
    """Tell whether a value is a switch, a number or a single word, and so none of the user's content."""
    return isinstance(value, bool | int | float) or (isinstance(value, str) and bool(re.fullmatch(r"\w{1,32}", value)))


def _suspects(attempt: PastAttempt) -> tuple[list[str], list[str]]:
    """Return the ids of the request's images, the newest first, and of those that no answer has followed yet."""
    items, known = input_items(attempt.recalled), attempt.profile.refused_images
    last_answer = max((index for index, item in enumerate(items) if is_from_model(item)), default=0)
    images, new = (
        [name for name in dict.fromkeys(map(image_id, reversed(index_of(part).image_parts()))) if name not in known]
        for part in (items, items[last_answer:])
    )
    return images, new


def _trials(suspects: list[str], new: list[str], here: list[PastAttempt], room: int) -> Iterator[Remedy]:
    """List the image sets to leave out next: as small as `room` allows, and all suspects for the last request."""
    tried = [{*one.overlay.get("refused_images", ())} for attempt in here for one in attempt.remedies]
    yield from (one for one in here[0].lessons.as_remedies() if "refused_images" in one.overlay)
    if room > 1:
        untried = [name for name in suspects if not any(name in names for names in tried)]
        new_left = len({*new} & {*untried})
        size = 1 if 0 < new_left < room - 1 else ceil(len(untried) / (room - 1))
        larger = chain.from_iterable(combinations(suspects, count) for count in range(2, len(suspects)))
        if names := untried[:size] or next(([*one] for one in larger if {*one} not in tried), []):
            yield _without(names)
    yield _without(suspects)


def _without(images: Sequence[str]) -> Remedy:
    return Remedy({"refused_images": sorted(images)}, fallbacks.WITHOUT_REFUSED_IMAGES, "history")


def _narrowed(remedies: Remedies, images: list[str]) -> Remedies:
    """Narrow any remedy that withholds all images, even future ones, to withhold only this request's."""
    return tuple(_without(images)._replace(tried_for=one.tried_for) if _refuses_all(one) else one for one in remedies)


def _refuses_all(remedy: Remedy) -> bool:
    return "input_image" in remedy.overlay.get("refuses", {}).get("parts", ())


def _withholds_images(step: TryRemedies) -> bool:
    newest = step.remedies[-1]
    return "image" in step.may_lose and (_refuses_all(newest) or newest.fallback == fallbacks.ONE_IMAGE)


def _is_blind(step: TryRemedies) -> bool:
    """Whether the step is a fallback, which is tried for an error that names nothing."""
    return step.remedies[-1].fallback in fallbacks.FALLBACK_NAMES and step.remedies[-1].scope == "thread"
