"""Write the fits in this directory and their predictions. Run it with likewise 0.1.0."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import likewise as lw

directory, rng = Path(__file__).parent, np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(0, 10, 60), "z": rng.uniform(-1, 2, 60)})
data["s"], data["g"] = rng.random(60) < 0.5, np.arange(60) // 4
data["y"] = np.sin(data["x"]) + rng.normal(size=15)[data["g"]] + rng.normal(size=60)
data["grade"] = pd.Categorical(np.array(["low", "mid", "high"])[np.digitize(data["y"], [0, 1])])
fits = {
    "precedence": lw.fit("y ~ I(z > 1 & s) + I(log(z) > 0)", data, dispersion="I(z > 1 | s)"),
    "knots": lw.fit("y ~ bs(x, knots=[6, 3]) + ns(z, knots=[1, 1]) + scale(g, 3, 2)", data),
    "unordered": lw.fit("grade ~ x", data, family="ordinal"),
    "pairwise": lw.fit("y ~ I(z > 1 & s) + (1 | g)", lw.Design(data, psu="g")),
}
new = {"x": [1, 4, 8, 9], "z": [0.5, 1.5, 0.5, np.nan], "s": [False, False, True, True]}
new["g"] = [0, 1, 2, 3]
answers = {"new": new}
for name, fit in fits.items():
    fit.save(directory / f"{name}.lw")
    answers[name] = {
        "loglik": fit.loglik,
        "predictions": fit.predict(new).to_numpy().tolist(),
        "interval": fit.confint(fit.params.index[1]).iloc[0, :2].tolist(),
    }
(directory / "answers.json").write_text(json.dumps(answers) + "\n")
