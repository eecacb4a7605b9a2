"""From a Lark grammar to rules that accept the texts that the lark package's default parser does.

That parser is Earley's, and where it expects a terminal it calls `re.match`. So a terminal has one end, which `re`
picks by looking at the text around it: `NAME NAME` never matches `ab`, and `/<.*?>/` stops at the first `>`.

    text ─▶ syntax ─▶ definitions ─▶ lowering: rules over lexemes ─▶ boundaries: rules over characters
                       └─▶ regex trees ─▶ matching ─▶ lexemes ───────────┘
"""
