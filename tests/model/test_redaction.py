"""What counts as a secret, and what is left of a value or a message without it."""

import logging

import pytest

from iceflow.model.secrets.redaction import redact, redact_quoted, remember, separate

WORD = "made-up-4-tests"


@pytest.mark.parametrize(
    "name",
    ["password", "PGPASSWORD", "db_pass", "token", "githubToken", "client-secret", "api_key", "aws_secret_access_key"],
)
@pytest.mark.parametrize("value", [WORD, "word", 12345678, WORD.encode()])
def test_a_value_with_a_telling_name_is_hidden(name, value):
    assert separate(name, repr(value))[0] == "'<hidden>'"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", "user_id"),
        ("sort_key", "column2"),
        ("tokens", 5),
        ("pass", 2),
        ("pad_token", "<pad>"),
        ("bypass", "cache"),
        ("author", "Woolf"),
        ("password_env", "DB_PASSWORD"),
        ("token_file", "/run/token"),
        ("password", None),
        ("auth", False),
        ("url", "http://example.org:8080/users/@ada?mail=a@example.org&key=user_id"),
        ("url", "mqtt://sensor42@[::1]:1883"),
        ("url", "abfss://container1@account.example/a"),
        ("image", "python:3@sha256:00ff"),
        ("columns", ["password", "name"]),
    ],
)
def test_an_ordinary_value_is_left_as_it_is(name, value):
    assert separate(name, repr(value)) == (repr(value), [])


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://etl:%s@db.example:5432/sales",
        "redis://:%s@db.example",
        "amqp://ada@example.org:%s@db.example/",
        "https://%s@git.example/repo",
        "https://api.example/v1?access_token=%s&page=2",
        "https://api.example/v1?page=2&key=%s",
        "https://blobs.example/a?X-Amz-Signature=%s",
        "jdbc:sqlserver://db.example;user=etl;password=%s;database=sales",
        "host=db.example password=%s dbname=sales",
        "host=db.example password = '%s' dbname=sales",
        "Server=db.example;Pwd={%s};Database=sales",
        "etl:%s@tcp(db.example:3306)/sales",
        "Authorization: Bearer %s",
        '{"host": "db.example", "password": "%s"}',
    ],
)
def test_only_the_secret_part_of_a_url_or_connection_string_is_hidden(form):
    hidden, secrets = separate("target", repr(form % WORD))
    assert (hidden, set(secrets)) == (repr(form % "<hidden>"), {WORD})
    assert separate("target", hidden)[0] == hidden


@pytest.mark.parametrize("word", ["p@ss", "a/b", "a#b?c", "it's", 'a"b', "two words", "a:b", "p%40ss", "123456"])
def test_a_password_in_a_url_need_not_be_escaped(word):
    assert separate("url", repr(f"mysql://etl:{word}@db.example/a"))[0] == "'mysql://etl:<hidden>@db.example/a'"


def test_secrets_are_found_inside_containers_and_objects():
    written = f"[Login(host='a', password='{WORD}'), {{'headers': {{'X-Api-Key': '{WORD}'}}, 'port': 1}}]"
    assert separate("databases", written)[0] == written.replace(WORD, "<hidden>")


def test_a_password_that_is_a_plain_word_does_not_mangle_names():
    remember(["marmoset"])
    assert redact("step 'marmoset' failed") == "step 'marmoset' failed"
    assert redact_quoted("marmosets refuse 'marmoset'") == "marmosets refuse '<hidden>'"


def test_every_log_record_is_redacted_with_its_traceback(caplog):
    remember(["one/2+three"])
    error = ValueError("sent one%2F2%2Bthree")
    logging.getLogger("library").warning("using %s", "one/2+three", exc_info=error)
    assert "using <hidden>" in caplog.text
    assert "ValueError: sent <hidden>" in caplog.text


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("/data/auth=google/2020.csv", "/data/auth=google/2020.csv"),
        ("s3://laps/pass=final/a.csv", "s3://laps/pass=final/a.csv"),
        ("token=abc123xyz&year=2020", "token=<hidden>&year=2020"),
        ("password=a&b", "password=<hidden>"),
        ("https://host/token=abc123xyz/", "https://host/token=<hidden>"),
    ],
)
def test_what_selects_the_input_is_not_hidden_and_so_is_still_compared(value, stored):
    assert separate("input", repr(value))[0] == repr(stored)
