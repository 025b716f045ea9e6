import pytest

from rlkit.redaction import HIDDEN, find_secrets, hide, hide_in_data, holds_secret

SECRET = "Zq7hunter2"
SECRET_NAMES = """
api_key apiKey APIKey apikey X-Api-Key OPENAI_API_KEY api_key_2 api_keys openai_key password
db_password PGPASSWORD passwd pwd db_pass passphrase token hf_token accessToken authtoken
github_token secret client_secret aws_secret_access_key aws_access_key_id private_key auth
Authorization Proxy-Authorization Cookie credentials _password
"""
OTHER_NAMES = """
key keys num_keys has_key obs_key goal_key monkey max_tokens tokens eos_token pad_token
tokenizer token_file password_length api_key_env secret_word author bypass render_pass passenger
compass
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_text_under_a_usual_name_is_hidden_at_any_depth(name):
    tree = {"servers": [{"size": 3, name: SECRET}]}
    assert hide(tree) == {"servers": [{"size": 3, name: HIDDEN}]}
    assert find_secrets(tree) == {SECRET}
    assert holds_secret(SECRET, name)
    assert tree["servers"][0][name] == SECRET


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_names_of_the_task_are_no_secrets(name):
    tree = {name: "yellow"}
    assert hide(tree) is tree
    assert hide(f"{name}=yellow") == f"{name}=yellow"
    assert not holds_secret(tree)


def test_a_number_is_a_secret_only_under_the_name_of_a_credential():
    tree = {"secret": 7, "token": 2, "password": 123456, "api_key": None, "auth": False}
    tree |= {"password_attempts": 3, "access_tokens": 20}
    assert hide(tree) == {**tree, "password": HIDDEN}


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:{}@db.example:5432/prices",
        "redis://:{}@db.example",
        "amqp://me@corp.example:{}@db.example/",
        "me:{}@tcp(db.example:3306)/prices",
        "https://sim.example/v1?size=3&api_key={}&mode=fast",
        "https://sim.example/v1?key={}",
        "https://blob.example/data.npz?sv=2020&sig={}",
        "Server=db;Uid=me;Pwd={};Database=prices",
        "Driver=x;Password={{{}}};Port=1",
        "host=db password={} dbname=prices",
        "Authorization: {}",
        "it sent Bearer {} twice",
        "with kwargs ({{'api_key': '{}', 'size': 3}})",
        '{{"password": "{}"}}',
        "Market(size=3, token='{}')",
        "ppo env_kwargs=api_key:{},size:3",
        "simulator --token {} --fast",
    ],
)
def test_a_credential_in_a_text_is_hidden_and_the_rest_is_kept(text):
    assert hide(text.format(SECRET)) == text.format(HIDDEN)
    assert find_secrets({"address": text.format(SECRET)}) == {SECRET}
    assert not holds_secret(text.format(HIDDEN))


@pytest.mark.parametrize("password", ["p@ss/w:rd#1", "12345", "it's"])
def test_a_password_in_a_url_may_have_any_characters(password):
    assert hide(f"mysql://me:{password}@db/prices") == f"mysql://me:{HIDDEN}@db/prices"


@pytest.mark.parametrize(
    "text",
    [
        "http://sim.example:8080/users?mail=me@corp.example",
        "ssh://git@code.example/project",
        "my_envs:Market-v0",
        "linear:1.0,0.05",
        "max_tokens=5, key=red, secret=7, token=None",
        "Pass api_key=... when loading.",
        "the bearer carries a flag",
        "logs/pass=1/token=red/a.csv",
        "recall:top@10",
        "12:30@home",
        "docker://sim:1.0@sha256:ab12",
    ],
)
def test_a_text_with_no_credential_is_unchanged(text):
    assert hide(text) == text


def test_secrets_in_pairs_flags_bytes_and_keys_are_hidden():
    tree = {
        "headers": [("Authorization", SECRET)],
        "command": ["sim", "--token", "abc"],
        "auth": ("me", b"\xffabc"),
        "weights": {"ftp://me:abc@host": 1},
        "key": "sk-live_x",
        "objects": ["token", "wall"],
    }
    assert hide(tree) == {
        "headers": [["Authorization", HIDDEN]],
        "command": ["sim", "--token", HIDDEN],
        "auth": [HIDDEN, HIDDEN],
        "weights": {f"ftp://me:{HIDDEN}@host": 1},
        "key": HIDDEN,
        "objects": ["token", "wall"],
    }


def test_a_known_secret_is_hidden_wherever_it_turns_up():
    known = find_secrets({"Authorization": f"Bearer {SECRET}", "password": "lion"})
    said = hide(f"{SECRET} and lion were refused a million times", known)
    assert said == f"{HIDDEN} and {HIDDEN} were refused a million times"
    assert holds_secret({"greeting": f"hello {SECRET}"}, known=known)
    assert hide({"api_key": SECRET, "url": f"http://h/{SECRET}"})["url"] == f"http://h/{HIDDEN}"


def test_a_password_that_is_also_a_name_leaves_the_name():
    assert hide({"password": "password"}) == {"password": HIDDEN}


def test_a_tree_that_holds_itself_is_searched_once():
    tree = {"password": SECRET}
    tree["again"] = tree
    assert find_secrets(tree) == {SECRET}


@pytest.mark.parametrize("name", ["token", "next_token", "secret", "pass", "auth", "cookie"])
def test_in_data_a_plain_word_under_a_name_of_games_is_kept(name):
    for word in ("X", "crane", "Elephant", "CRANE", "", ","):
        assert hide_in_data(word, ["info", name]) == word
    assert hide_in_data(f"take the {name}: gold", ["info", "said"]) == f"take the {name}: gold"
    assert hide_in_data(SECRET, ["info", name]) == HIDDEN
    assert hide_in_data(f"{name}={SECRET}", ["info", "said"]) == f"{name}={HIDDEN}"
    assert hide({name: "crane"}) == {name: HIDDEN}


@pytest.mark.parametrize("names", [["password"], ["db_pass"], ["credentials", "main"]])
def test_in_data_any_text_under_the_name_of_a_credential_is_hidden(names):
    assert hide_in_data("lion", ["info", *names]) == HIDDEN


@pytest.mark.parametrize("piece", ["://a", "://a:", "password=", "token=( ", "max_"])
def test_a_secret_is_found_after_a_long_text_that_repeats_itself(piece):
    """A search that went back over the text for each piece would take minutes."""
    assert SECRET not in hide(piece * 20_000 + f"=\nmysql://me:{SECRET}@db")
