"""`MathReward`: answer extraction, equivalence, invalid references and time limits."""

import asyncio
import math
import time

import numpy as np
import pytest

from rlmods import InputError
from rlmods.envs import ChatEnv, MathReward
from rlmods.envs.rewards.answer_extraction import extract_final_answer

POWER_TOWER = "9^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def reward():
    return MathReward()


def score_completion(reward, reference, completion):
    return reward.score(completions=[completion], answer=[reference])[0]


@pytest.mark.parametrize(
    ("reference", "completion", "expected"),
    [
        # Reasoning
        ("4", r"<think>Maybe \boxed{4}. No.</think>The answer is 5.", 0),
        ("4", "<think>Let me try 3, or perhaps 4", 0),
        ("4", "<answer>4</answer><reasoning>Not 5.</reasoning>", 1),
        ("5", r"\boxed{5\text{ is wrong}}", 0),
        ("1:15", r"\boxed{2:30}", 0),
        ("1:15", r"\boxed{01:15}", 1),
        ("4", r"<think>So \boxed{4}</think>", 0),
        ("4", r"So \boxed{4}.</think>I do not know.", 0),
        ("4", r"<think>a</think>Hm.<think>\boxed{4}", 0),
        ("4", r"[THINK]\boxed{4}", 0),
        ("5", r"<think>So \boxed{7}. No.</think> We add them. \boxed{5}", 1),
        # Boxes
        ("9", r"I get \boxed{6}. That misses a case, so it is \boxed{9}.", 1),
        ("6", r"I get \boxed{6}. That misses a case, so it is \boxed{9}.", 0),
        ("9", r"The final answer is $6$. I hope so. No: \boxed{9}", 1),
        ("9", r"\boxed{6}. No, the answer is 9.", 1),
        ("6", r"\boxed{6}. This answer is valid in all 3 cases.", 1),
        ("6", r"\boxed{6}, in \boxed{} as requested", 1),
        ("6", r"$\boxed 6$", 1),
        ("6", r"\fbox{6}", 1),
        ("6", r"\boxed{\boxed{6}}", 1),
        ("6", r"\boxed{6", 0),
        ("5", r"\boxed{4} or \boxed{5}", 0),
        ("5", r"\boxed{5}, \boxed{5}", 1),
        ("16 and 81", r"$\boxed{81}$ and $\boxed{16}$", 1),
        # Tags and answer lines
        ("34", "We have $n = 17$ pairs.\n<answer>34</answer>", 1),
        ("34", r"\boxed{17} <answer>So \boxed{34}, in 2 steps</answer>", 1),
        ("34", "<answer>17</answer> <answer>\n34\n</answer> in 2 steps", 1),
        ("34", "<answer>17 or 34</answer>", 0),
        ("34", "We have $n = 17$.\n**Final Answer:** 34\nThat took 2 steps.", 1),
        ("34", "### Final Answer\n\n$$\n34\n$$\nThat took 2 steps.", 1),
        ("34", "The answer is **34** because 17 is half of it.", 1),
        ("34", "The answer is 34 apples in 2 boxes.", 1),
        ("34", "Answer: After 2 days Tom has 34 apples.", 1),
        ("34", "The answer is 34. The answer is correct.", 1),
        ("34", "The answer is 34!", 1),
        ("34", "The answer is not 34.", 0),
        ("34", "The answer is 34 or maybe 35.", 0),
        ("34", "#### Step 1\nIt is 34.", 1),
        ("2", "#### 2 + 3", 0),
        ("x+1", "The answer is 1 + x.", 1),
        ("Paris", "The answer is Paris.", 1),
        ("yes", "Answer: Yes, because 3 > 2.", 1),
        ("B", "The answer is (B) 42.", 1),
        ("B", "The answer is B.", 1),
        ("B", "The answer is (B) or (C).", 0),
        (r"\text{June 20}", "The answer is June 20.", 1),
        (r"\text{4:30 p.m.}", "The answer is 4:30 p.m.", 1),
        # Remarks about an answer do not replace the answer
        ("5", "\\boxed{5}\n\nNote: a common wrong answer is 7.", 1),
        ("7", "\\boxed{5}\n\nNote: a common wrong answer is 7.", 0),
        ("5", r"\boxed{5}. To check: if the answer is 6, then 2*6=12, which is too big.", 1),
        ("5", r"\boxed{5}. For a square, the answer is 7.", 1),
        ("5", r"\boxed{5}. Many students think the answer is 7.", 1),
        ("5", r"\boxed{5}. Check the answer: 2 + 5 = 7.", 1),
        ("5", "The answer is 5. One might think the answer is 7.", 1),
        ("5", "It is 5. A common wrong answer is 7.", 1),
        ("7", r"\boxed{5}. I missed a case, so the correct answer is 7.", 1),
        ("7", "\\boxed{5}\nThat misses a case.\n**Final Answer:** 7", 1),
        ("7", "\\boxed{5}\n#### 7", 1),
        # A label that introduces a worked solution
        ("18", "Answer: Let's think step by step.\nShe sells 9 eggs.\nShe makes 9 * 2 = 18 dollars.", 1),
        ("18", "### Answer:\n1. She sells 9 eggs.\n2. She makes $18.", 1),
        ("1", "### Answer:\n1. She sells 9 eggs.\n2. She makes $18.", 0),
        ("18", "**Answer:**\n**Step 1:** She sells 9 eggs.\n**Step 2:** She makes $18.", 1),
        ("18", "Answer: She has 16 eggs.\nShe sells 9.\nShe makes 18 dollars.", 1),
        ("18", "Answer: 16 - 7 = 9 eggs.\n9 * 2 = 18 dollars.", 1),
        ("18", "To find the answer: first subtract 7 from 16.\nThen 9*2 = 18.", 1),
        ("18", "The answer is found by doubling 9. That gives 18.", 1),
        ("18", "Answer: She makes $18.\n\nExplanation: she sells 9 eggs at $2.", 1),
        ("18", "9 * 2 = 18.\nAnswer: She makes $18.\nThat took 2 steps.", 1),
        ("18", "Answer: 18\nShe sells 16 - 7 = 9 eggs.", 1),
        ("18", "Answer: She makes **$18** from 9 eggs.", 1),
        ("12", "Answer: 3 boxes times 4 apples = 12 apples", 1),
        ("5", "The answer is 5 when x = 2.", 1),
        ("3", "Answer:\n- 3", 1),
        ("Paris", "Answer: Paris. It has 20 districts.", 1),
        ("No", "Answer: No, 7 is not even.", 1),
        ("B", "The answer is option B.", 1),
        # Words that negate or change a value
        ("5", "The answer isn't 5", 0),
        ("5", "The answer cannot be 5.", 0),
        ("5", "It is not equal to 5.", 0),
        ("5", "The answer is not **5**.", 0),
        ("5", "So x \N{NOT EQUAL TO} 5.", 0),
        ("6", "The answer isn't 5, it is 6.", 1),
        ("5", "The answer is negative 5", 0),
        ("-5", "The answer is negative 5", 1),
        ("-5", "It is minus $5$.", 1),
        ("5", "The answer is plus or minus 5.", 0),
        ("7", "The answer is 10 minus 3.", 1),
        ("5", "The answer is the square root of 5.", 0),
        ("5", "The answer is 5 squared.", 0),
        ("5", "The answer is at least 5.", 0),
        ("5", "The answer is 5 or more.", 0),
        ("5", "She needs at least 5 buses.", 1),
        # A calculation in prose states its result, and an equation does not
        ("14", "She has 4 apples * 3 + 2 = 14 apples.", 1),
        ("3.33", r"Each gets \(10 / 3 = 3.33\) dollars.", 1),
        ("12", "That is 3 x 4 = 12.", 1),
        ("0", "We must solve $x^2 - 3x + 2 = 0$.", 0),
        ("10", "So 2x = 10.", 0),
        # Rates
        ("18", "Janet makes $18 per day.", 1),
        ("18", "The answer is 18 per hour.", 1),
        ("18", "She earns $18/week.", 1),
        (r"18 \text{ dollars}", "Janet makes $18 per day.", 1),
        ("18 per hour", "Janet makes $18 per day.", 0),
        ("0.18", "It grows by 18 per cent.", 1),
        # No marker
        ("34", "We have $n = 17$ pairs, so 34 socks.", 1),
        ("5", "2 + 3 = 5", 1),
        ("5", "So 2+3=5.", 1),
        ("5", "It is 5, not 4.", 1),
        ("5", "It is 5!", 1),
        ("5", "There are five (5).", 1),
        ("5", "Result:5", 1),
        ("5", "答案是5。", 1),
        ("5", "Options:\n- 4\n- 5", 1),
        ("6", "One costs $5 and the other costs $6.", 1),
        ("81", "The roots are 16 and 81.", 0),
        (r"2\sqrt3", r"The side is \( 2 \sqrt{3} \) long.", 1),
        ("3000000", "It costs $3 million.", 1),
        ("Paris", "Paris.", 1),
        ("34", "We double it (that makes 34).", 1),
        ("34", "<result>34</result>", 1),
        ("34", '{"steps": 2, "answer": 34}', 1),
        ("34", "It takes 2 steps. <answer>34", 1),
        ("18", "She earns $18/day.", 1),
        ("5", "He finishes 5th.", 1),
        # References that are solutions
        (r"We add 1. So $\boxed{\frac12}$ of the 8 remain.", "0.5", 1),
        ("The mode is $x=0$.", "0", 1),
        ("3 + 4 = 7 eggs\nA: 7", "7", 1),
    ],
)
def test_one_final_answer_is_extracted(reward, reference, completion, expected):
    assert score_completion(reward, reference, completion) == expected


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        (6.022e23, r"6.022 \times 10^{23}"),
        ("6.022e23", r"6.022 \times 10^{23}"),
        (np.float32(0.1), "0.1"),
        (["$1/2$"], "0.5"),
        (0.1 + 0.2, "0.3"),
        (math.inf, r"\infty"),
        ("1.6e-19", "1.6 \N{MULTIPLICATION SIGN} 10⁻¹⁹"),
        ("1e-5", "10^{-5}"),
        (r"\frac13", "0.333333"),
        (r"\frac{10^{23}}{3}", "3.333333e22"),
        (r"\sqrt2", "1.41421356"),
        (r"\frac32", "1 1/2"),
        (r"\frac32", "1½"),
        ("6", "2(3)"),
        ("1", r"\sin^2 1 + \cos^2 1"),
        ("-1./3", r"-\frac13"),
        (r"\frac{12}{5,\!525}", "12/5525"),
        (r"\$16,\!386.16", "16386.16"),
        (r"25\%", "25"),
        (r"25\%", "0.25"),
        ("7.2", "7.2%"),
        (r"33\frac13\%", r"\frac13"),
        (r"2\sqrt{3}\pi", "2*sqrt(3)*pi"),
        (r"1+\sqrt{3} i", r"i\sqrt3 + 1"),
        ("silent", r"\text{Silent}"),
        (r"\text{does not exist}", "Does not exist"),
        ("no solution", r"\text{No solution.}"),
        (r"\text{(C)}", "C"),
        ("42", r"\textbf{(C)}\ 42"),
        (r"\text{A,C,F}", "F, A, and C"),
        ("5", r"\text{Area} = 5"),
        ("5", r"\text{The area is } 5"),
        ("2 s", "2s"),
        ("2 g h", "2gh"),
        (r"\cos 13^\circ", r"\sin(77^{\circ})"),
        ("ab", r"a \cdot b"),
        ("5", "x = 2 + 3 = 5"),
        ("5", "2 + 3 = 5"),
        ("5", "5 = x"),
        ("6", r"A = \frac12 bh = 6"),
        ("5", "AB = 5"),
        ("30", r"m\angle ABC = 30^\circ"),
        ("2x", "f^{-1}(x) = 2x"),
        ("2x", r"\frac{dy}{dx} = 2x"),
        ("x^2+2x+1", "(x+1)^2 = x^2+2x+1"),
        ("(3,-1)", "(x,y) = (3,-1)"),
        (r"\frac12 mg", r"\frac{mg}{2}"),
        (r"\frac12 mg", r"0.5 \text{ mg}"),
        ("5 mg", "5"),
        ("500", "500mg"),
        ("18", r"\color{red}{18}"),
        ("All real numbers.", r"\text{all real numbers}"),
        ("$C$ is not invertible", r"C \text{ is not invertible}"),
        ("R-r", "-r+R"),
        ("E_1 + 2 E_2", "2E_{2} + E_{1}"),
        (r"\frac \pi4", r"\pi/4"),
        (r"25\pi \text{ square feet}", r"25\pi \text{ square feet}"),
        (r"25\pi \text{ square feet}", r"25\pi"),
        (r"25\pi \text{ square feet}", r"25 \pi \, \mathrm{ft}^2"),
        ("5 m", r"5 \text{ meters}"),
        (r"45\text{ mph}", "45 miles per hour"),
        (r"30^\circ", "30 degrees"),
        ("4210_5", "4210_{5}"),
        ("4210_5", "4210"),
        (r"\text{4:30 p.m.}", r"4:30 \text{ PM}"),
        ("16 and 81", "81, 16"),
        (r"7, -2, \text{ and } -5", "-5,-2,7"),
        ("$x=-3$ or $x=3$", r"\pm 3"),
        (r"1 \pm \sqrt{19}", r"1-\sqrt{19}, 1+\sqrt{19}"),
        (r"\{1,2\}", "2, 1"),
        ("x=1, y=2", "y=2, x=1"),
        ("x=1, y=2", "(1,2)"),
        ("(1,200)", "(1, 200)"),
        (r"(\frac13, 1e-19)", r"(0.333333, 10^{-19})"),
        (r"x \in [-2,7]", "[-2, 7]"),
        (r"(3,\infty)", "x > 3"),
        (r"(-\infty,0) \cup \{1\}", r"\{1\} \cup (-\infty,0)"),
        ("y=2x+1", "2x-y+1=0"),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{bmatrix}0.5\\3\end{bmatrix}"),
    ],
)
def test_equal_answers_score_1(reward, reference, answer):
    assert score_completion(reward, reference, rf"\boxed{{{answer}}}") == 1


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        (1.6e-19, "0"),
        ("0", "1.6e-19"),
        (r"1.6 \times 10^{-19}", r"9 \times 10^{-20}"),
        ("2^{-2000}", "2^{-2001}"),
        ("1.6e-19 x", "9e-20 x"),
        ("q = 1.6e-19", "q = 0"),
        ("x < 1e-19", "x < 2e-19"),
        ("(1, 1e-19)", "(1, 2e-19)"),
        (r"\begin{pmatrix} 1e-9 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 0 \\ 1 \end{pmatrix}"),
        ("10^{60}", "10^{60}+1"),
        (1234560.0, "1234561"),
        ("1e6", "1000001"),
        ("16386.16", "16386.17"),
        (r"\frac13", "0.33"),
        (r"25\%", r"0.25\%"),
        ("5", "2(3)"),
        ("3", "1 2"),
        ("12", "1 2"),
        ("5", "5t"),
        ("0", "x^2-3x+2=0"),
        ("1", "x^2+y^2=1"),
        ("1", "xy=1"),
        ("1", r"\sin x=1"),
        ("5", "2x+1=5"),
        ("5", "3=4=5"),
        ("5", "x=2+2=5"),
        ("1, 2", "x^2=1, y^2=2"),
        ("x+y=z", "z"),
        (r"\frac{1}{2} mg", r"\frac12"),
        (r"\frac12", r"\frac{1}{2} mg"),
        (r"\frac13 ml^2", r"\frac13"),
        ("2mg", "2"),
        ("all real numbers", r"\text{no real numbers}"),
        ("x + 2 s", "x + 2"),
        ("5", r"5 \text{ million}"),
        ("5", r"5 \text{ squared}"),
        ("5", r"5 \text{ or more}"),
        ("5", r"5 \text{ (or 6)}"),
        ("2", r"2\mathrm{i}"),
        ("silent", "listen"),
        ("ACB", "ABC"),
        ("on", "no"),
        ("silent, 3", "listen, 3"),
        (r"\text{June 20}", r"\text{July 20}"),
        ("R-r", "r-R"),
        (r"5\text{ cm}", r"5\text{ km}"),
        ("3 cm, 4 kg", "3 kg, 4 cm"),
        ("4210_5", "4210_7"),
        (r"9\text{ a.m.}", r"9\text{ p.m.}"),
        (r"\text{4:30 p.m.}", r"2:15\text{ p.m.}"),
        ("16 and 81", "81"),
        ("16 and 81", "16, 81, 4"),
        ("81", "16, 81"),
        ("1, 1, 2", "1, 2, 2"),
        ("x=1, y=2", "x=2, y=1"),
        ("x=1, y=2", "2, 1"),
        ("(1,2)", "(2,1)"),
        ("(1,2)", "[1,2]"),
        (r"\{1,2\}", "(1,2)"),
        (r"\infty", r"-\infty"),
        ("1", r"\frac{0}{0}"),
    ],
)
def test_different_answers_score_0(reward, reference, answer):
    assert score_completion(reward, reference, rf"\boxed{{{answer}}}") == 0


@pytest.mark.parametrize("template", ["She gets 18 {}.", "The answer is 18 {}.", r"\boxed{{18 {}}}"])
@pytest.mark.parametrize(
    "unit", ["per day", "per week", "per box", "a day", "dollars per person", "km per hour", "square feet", "men"]
)
def test_a_unit_does_not_change_the_value(reward, template, unit):
    assert reward.score(completions=[template.format(unit)] * 2, answer=["18", "19"]) == [1, 0]


@pytest.mark.parametrize(
    ("reference", "error_pattern"),
    [
        ("Yes, since the set is closed", "is prose"),
        (r"So there are $\boxed{}$ primes in that range.", "is empty"),
        ("We add 3 and 4 and then we get 7 eggs", "is prose"),
        (r"\frac{1}{2", "unbalanced braces"),
        (r"So \boxed{4", "no final answer"),
        ("$ $", "no final answer"),
        ("1+" * 600 + "1", "more than 1000 characters"),
        (math.nan, "needs text or a number"),
        (["1", "2"], "needs text or a number"),
        (None, "needs text or a number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_reference_is_an_error_before_sampling(reward, reference, error_pattern):
    rows = [{"prompt": "Q?", "answer": answer} for answer in [*"1234567", reference]]
    with pytest.raises(InputError, match=f"row 8: .*{error_pattern}"):
        ChatEnv(rows, [reward])


def test_checking_references_does_not_start_the_parser():
    reward = MathReward()
    ChatEnv([{"prompt": "Q?", "answer": rf"\frac{{{index}}}{{7}}"} for index in range(1000)], [reward])
    assert reward._client._worker is None


@pytest.mark.parametrize("timeout", [0, -1, math.inf, math.nan])
def test_an_invalid_timeout_is_an_error(timeout):
    with pytest.raises(InputError, match="timeout must be a positive"):
        MathReward(timeout=timeout)


def test_a_timeout_scores_0_unless_the_reference_causes_it():
    completions = [rf"\boxed{{{POWER_TOWER}}}", "4", "5", rf"\boxed{{{POWER_TOWER}}}"]
    rewards = MathReward(timeout=0.5).score(completions=completions, answer=["4", *[POWER_TOWER] * 3])
    assert rewards == pytest.approx([0, math.nan, math.nan, 1], nan_ok=True)


def test_a_killed_worker_is_restarted():
    reward = MathReward()
    assert score_completion(reward, "1/2", "0.5") == 1
    reward._client._worker.process.kill()
    reward._client._worker.process.wait()
    assert score_completion(reward, "1/2", "0.5") == 1


def test_a_worker_is_replaced_after_its_request_limit(monkeypatch):
    reward = MathReward()
    assert score_completion(reward, "1/2", "0.5") == 1
    first_process = reward._client._worker.process
    monkeypatch.setattr("rlmods.envs.rewards.math_client.MAX_REQUESTS_PER_WORKER", 1)
    assert score_completion(reward, "1/2", "0.5") == 1
    assert first_process.poll() is not None


def test_grading_does_not_block_the_event_loop():
    async def count_ticks():
        columns = {"final_responses": [rf"\boxed{{{POWER_TOWER}}}"], "answer": ["4"]}
        task = asyncio.create_task(MathReward(timeout=0.5).call_function(columns, 1))
        tick_count = 0
        while not task.done():
            await asyncio.sleep(0.01)
            tick_count += 1
        return task.result(), tick_count

    rewards, tick_count = asyncio.run(count_ticks())
    assert rewards == [0] and tick_count > 10


REPEATED_TEXTS = [
    *"{$1 \n#*-(\\",
    *[
        r"\boxed{",
        r"\boxed{1},",
        r"\boxed ",
        r"\text{",
        r"\(",
        r"\[",
        "$$1",
        "$1,",
        r"\$",
        "<<",
        "<answer>",
        "</think>",
    ],
    *["answer is ", "answer is correct ", "answer:", "####", "#### a", "\nA: ", "1,", "1 ", "x + ", "1 or ", "1 cm "],
    *["if the answer is ", "answer: 1 ", "not be ", "to ", "1 per ", "1 = ", "**1", "\n1. ", "minus ", "1 cm per "],
]


@pytest.mark.parametrize("repeated_text", REPEATED_TEXTS)
def test_extraction_time_is_linear(repeated_text):
    start_time = time.thread_time()
    for prefix in ("", "The answer is ", "Answer: 1", r"\boxed{1}"):
        extract_final_answer(prefix + repeated_text * (100_000 // len(repeated_text)) + " z")
    assert time.thread_time() - start_time < 6  # A quadratic pattern takes minutes.


def test_long_boxes_are_graded_in_bounded_time(reward):
    completions = [rf"\boxed{{{text * (length // len(text))}!}}" for text in "1 ,a." for length in (990, 100_000)]
    start_time = time.process_time()
    assert reward.score(completions=completions, answer=["7"] * len(completions)) == [0] * len(completions)
    assert time.process_time() - start_time < 3
