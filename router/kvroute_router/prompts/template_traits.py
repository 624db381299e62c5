"""Engines read a template's source to guess whether it wants content as a list of parts.

These functions reach the same verdicts, right or wrong, because the verdict changes the prompt.
"""

from collections.abc import Container

from jinja2 import nodes


def _subject(node: nodes.Node | None) -> nodes.Node | None:
    """The expression under any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _name(node: nodes.Node | None) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None


def _is_content_of(node: nodes.Node, owners: Container[str | None]) -> bool:
    match _subject(node):
        case nodes.Getattr(node=owner, attr="content"):
            return _name(owner) in owners
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _name(owner) in owners
    return False


def _message_names(tree: nodes.Template) -> set[str | None] | None:
    """The variables that loop over `messages` or an alias of it; None where vLLM gives up."""
    lists: set[str | None] = {"messages"}
    assignments = [(_name(a.target), _name(_subject(a.node))) for a in tree.find_all(nodes.Assign)]
    while aliases := {target for target, source in assignments if source in lists} - lists:
        if None in aliases:
            return None
        lists |= aliases
    loops = tree.find_all(nodes.For)
    names = {_name(loop.target) for loop in loops if _name(_subject(loop.iter)) in lists}
    return None if None in names else names


def _content_parameters(
    macro: nodes.Macro, tree: nodes.Template, messages: set[str | None]
) -> set[str]:
    """The macro's parameters to which some call passes a message's content."""
    names = [parameter.name for parameter in macro.args]
    return {
        name
        for call in tree.find_all(nodes.Call)
        if _name(call.node) == macro.name
        for name, value in (
            *zip(names, call.args, strict=False),
            *((keyword.key, keyword.value) for keyword in call.kwargs),
        )
        if _is_content_of(value, messages)
    }


def vllm_passes_parts(tree: nodes.Template) -> bool:
    messages = _message_names(tree)
    if messages is None:
        return False
    content_names = {
        id(loop): _content_parameters(macro, tree, messages)
        for macro in tree.find_all(nodes.Macro)
        for loop in macro.find_all(nodes.For)
    }
    return any(
        _is_content_of(loop.iter, messages)
        or _name(loop.iter) in content_names.get(id(loop), {"content"})
        for loop in tree.find_all(nodes.For)
    )


def sglang_passes_parts(text: str, tree: nodes.Template) -> bool:
    return any(word in text for word in ("image", "audio", "video", "vision")) or any(
        _is_content_of(loop.iter, ("message", "msg", "m")) for loop in tree.find_all(nodes.For)
    )
