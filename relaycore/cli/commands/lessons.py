import click

from relaycore.cli.common import CommandError, chosen_settings, json_flag, settings_flags
from relaycore.cli.output import local_time, print_field, print_heading, print_json, print_yaml
from relaycore.config.settings import Settings
from relaycore.core.wire.items import json_text
from relaycore.core.wire.text import printable
from relaycore.debug.sources.saved import look_up
from relaycore.proxy.healing.lessons import Lesson, LessonStore
from relaycore.proxy.healing.remedy import combined


@click.group(invoke_without_command=True)
@json_flag
@settings_flags
@click.pass_context
def lessons(context: click.Context, as_json: bool) -> None:
    """List what healing has learned, with the error that taught each."""
    if context.invoked_subcommand:
        return
    store = _store(chosen_settings())
    found = store.all()
    if as_json:
        internal = {"format", "address", "values", "complaint", "is_general", "refused_bytes"}
        print_json([one.model_dump(exclude=internal) | {"expires_at": store.expiry(one)} for one in found])
        return
    for one in found:
        scope = f"thread {one.thread}" if one.thread else "every thread"
        print_heading(f"{one.id}  {one.channel}:{one.model}, {scope}")
        print_field("key", f"the one with the hash {one.key}" if one.key else "not recorded by an earlier release")
        print_field("error", one.error or "(it said nothing)")
        print_field("remedy", printable(json_text(one.remedy), 300))
        print_field("state", _state_of(one))
        print_field("learned", f"{local_time(one.learned_at)}, until {local_time(store.expiry(one))}")
    hint = "`relaycore lessons profile` prints them as profile lines; `relaycore lessons forget ID` removes one."
    click.secho(hint if found else "No lessons.", dim=True)


@lessons.command()
@click.argument("names", nargs=-1, metavar="[ID | CHANNEL | THREAD | KEY_HASH]...")
@click.option("--all", "everything", is_flag=True, help="Every lesson.")
@settings_flags
def forget(names: tuple[str, ...], everything: bool) -> None:
    """Forget lessons. A running relay notices at its next turn."""
    if not (names or everything):
        raise CommandError("Name a lesson, a channel or a thread, or give --all.")
    store = _store(settings := chosen_settings())
    chosen = _chosen(store, _with_full_thread_ids(settings, names))
    for lesson in chosen:
        store.forget(lesson)
    click.echo(f"Forgot {len(chosen)} lesson{'' if len(chosen) == 1 else 's'}.")


@lessons.command()
@click.argument("names", nargs=-1, metavar="[ID | CHANNEL | THREAD | KEY_HASH]...")
@settings_flags
def profile(names: tuple[str, ...]) -> None:
    """Print lessons as a profile for each channel, to keep or to send to us. A thread's own only if it is named.

    A guess is printed only if its id is given.
    """
    names = _with_full_thread_ids(settings := chosen_settings(), names)
    chosen = [one for one in _chosen(_store(settings), names) if one.is_confirmed or one.id in names]
    chosen = [one for one in chosen if not one.thread or {one.id, one.thread} & set(names)] or chosen
    for number, name in enumerate(dict.fromkeys(one.channel for one in chosen)):
        own = [one for one in chosen if one.channel == name]
        channel = settings.router.channels.get(name)
        base = channel.profile if channel else None
        models = {}
        for model in dict.fromkeys(one.model for one in own):
            entry = base.entry_for(model) if base else None
            like = {"like": entry} if entry and entry != model else {}
            models[model] = like | combined(one.remedy for one in own if one.model == model)
        # Pick an unused name, since the channel may already use the profile that an earlier run printed.
        stems = (f"{name}-learned{count or ''}".lower() for count in range(len(settings.profiles.names) + 1))
        where = settings.home / "profiles" / f"{next(one for one in stems if one not in settings.profiles.names)}.yaml"
        keys = sorted({one.key for one in own if one.key})
        if number:
            click.echo("---")
        print_yaml(
            {"extends": base.name if base else "generic", "models": models},
            f"Save as {where}, and give the channel {name} kind={where.stem}.",
            *([f"A profile holds for every key, but these come from {', '.join(keys)}."] if len(keys) > 1 else []),
            *(f"Refused with: {one.error}" for one in own if one.error),
        )


def _state_of(lesson: Lesson) -> str:
    if not lesson.is_confirmed:
        state = "unconfirmed, and not used" if lesson.window else "a guess, used only if a request is refused again"
    elif not lesson.key and (lesson.loses or lesson.is_about_an_endpoint):
        state = "used only if a request is refused again"
    else:
        state = "in force"
    where = f", only for the refused value of {', '.join(lesson.values)}" if lesson.values else ""
    return printable(state + where + (f"; loses: {', '.join(lesson.loses)}" if lesson.loses else ""))


def _names_of(lesson: Lesson) -> set[str | None]:
    return {lesson.id, lesson.channel, lesson.thread, lesson.key}


def _store(settings: Settings) -> LessonStore:
    return LessonStore(settings.home, settings.options.lesson_seconds)


def _with_full_thread_ids(settings: Settings, names: tuple[str, ...]) -> tuple[str, ...]:
    """Expand the names that are a thread's short id, or the id of one of its turns."""
    known = {name for one in _store(settings).all() for name in _names_of(one)}
    return tuple(named.thread if name not in known and (named := look_up(settings, name)) else name for name in names)


def _chosen(store: LessonStore, names: tuple[str, ...]) -> list[Lesson]:
    found = store.all()
    for name in names:
        if not name or not any(name in _names_of(one) for one in found):
            raise CommandError(f"{name!r} names no lesson; `relaycore lessons` lists them.")
    return [one for one in found if not names or _names_of(one) & set(names)]
