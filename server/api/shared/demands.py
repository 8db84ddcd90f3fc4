"""What the fields for structured output and tools demand of a reply."""

from llguidance import regex_to_lark

from trueodds.engine import InvalidRequest
from trueodds.server.structured.demand import Answer, Demand, Function
from trueodds.server.structured.lark import lark_string
from trueodds.server.structured.parts import GrammarPart, json_part, lark_part
from trueodds.server.wire.structured import AllowedChoice, AnswerFields, NamedChoice, StructuredOutputs, ToolFields

_ANY_OBJECT = {"type": "object"}


def answer_of(fields: AnswerFields) -> Answer | None:
    """None if the content is free."""
    wanted, structured = fields.response_format, fields.structured_outputs
    if wanted is None or wanted.type == "text":
        return None if structured is None else Answer(structured_part(structured), "structured_outputs")
    if structured is not None:
        raise InvalidRequest("Give response_format or structured_outputs, not both.", "structured_outputs")
    schema = wanted.json_schema.content if wanted.json_schema else _ANY_OBJECT
    return Answer(json_part(schema), "response_format")


def structured_part(option: StructuredOutputs) -> GrammarPart:
    if option.regex is not None:
        # Unicode has hundreds of digits, and nobody who writes \d means them.
        return lark_part(f"start: /{regex_to_lark(option.regex, use_ascii='d')}/")
    if option.choice is not None:
        return lark_part(f"start: CHOICE\nCHOICE: {' | '.join(map(lark_string, option.choice))}")
    if option.grammar is not None:
        return {"lark_or_gbnf": option.grammar}  # The process that tries it finds out which.
    return json_part(_ANY_OBJECT if option.json_schema is None else option.json_schema)


def tool_demand(fields: ToolFields) -> Demand:
    answer, choice, offered = answer_of(fields), fields.tool_choice, len(fields.tools)
    functions: dict[str, Function] = {}
    for function in (tool.function for tool in fields.tools):
        if function.name in functions:
            raise InvalidRequest(f"tools has two functions named {function.name}.", "tools")
        functions[function.name] = Function(function.name, function.parameters, function.strict)

    def named(choice: NamedChoice) -> Function:
        if choice.function.name not in functions:
            raise InvalidRequest(f"tool_choice names {choice.function.name}, which is not in tools.", "tool_choice")
        return functions[choice.function.name]

    parallel = fields.parallel_tool_calls if "parallel_tool_calls" in fields.model_fields_set else None
    if isinstance(choice, NamedChoice):
        return Demand(answer, offered, "required", [named(choice)])
    if isinstance(choice, AllowedChoice):
        allowed = {function.name: function for function in map(named, choice.allowed_tools.tools)}
        return Demand(answer, offered, choice.allowed_tools.mode, list(allowed.values()), parallel)
    if choice == "required" and not functions:
        raise InvalidRequest('tool_choice is "required", but there are no tools.', "tool_choice")
    if choice == "none" or not functions:
        return Demand(answer, offered)
    return Demand(answer, offered, choice, list(functions.values()), parallel)
