"""Facts about the test model, and requests as they go over the wire."""

from tests.server.process import events_of, strict_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, CONTEXT = 49152, 8192
EOS, CAT, DOG, NEWLINE, LONE_C3 = 2, 2644, 2767, 198, 142
HI = [{"role": "user", "content": "Hi"}]  # 31 tokens.


def forced(token_id):
    """Fields that make the model repeat one token."""
    return {"temperature": 0, "logit_bias": {str(token_id): 100}}


def send(http, **body):
    """To chat if the body has `messages`, else to completions."""
    return http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)


def post(http, **body):
    response = send(http, **body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def choice(http, **body):
    return post(http, **body)["choices"][0]


def stream(http, **body):
    response = send(http, **body, stream=True)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("data: [DONE]\n\n")
    return list(events_of(response.text.split("\n")))


def refusal(http, status=400, **body):
    response = send(http, **body)
    assert response.status_code == status, response.text
    error = strict_json(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
