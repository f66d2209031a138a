package optimizer

import (
	"encoding/json"
	"math"
	"os"
	"testing"
)

type reference struct {
	First     []float64
	Gradients [][]float64
	Rates     []float64
	Cases     []struct {
		Optimizer json.RawMessage
		Last      []float64
	}
}

// parse reads the settings in which an optimizer differs from the default of its name.
func parse(t *testing.T, text string) (o Optimizer) {
	for range 2 {
		if o = New(o.Name, 0); json.Unmarshal([]byte(text), &o) != nil {
			t.Fatalf("%s is no optimizer", text)
		}
	}
	return o
}

func converted[T Float](values []float64) (out []T) {
	for _, x := range values {
		out = append(out, T(x))
	}
	return out
}

func follow[T Float](t *testing.T, r reference, o Optimizer, want []float64, tolerance float64) {
	w, state := converted[T](r.First), make([]T, o.StateLen(len(r.First)))
	for i, g := range r.Gradients {
		NewStep[T](o, uint64(i+1), r.Rates[i]).Apply(Run[T]{w, state, converted[T](g)})
	}
	for i := range w {
		if !(math.Abs(float64(w[i])-want[i]) <= tolerance) {
			t.Fatalf("%+v in %T ends at %v, and PyTorch at %v", o, w[0], w, want)
		}
	}
}

func TestStepsAreThoseOfPyTorch(t *testing.T) {
	var r reference
	text, err := os.ReadFile("testdata/reference.json")
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil || len(r.Cases) == 0 {
		t.Fatal(err)
	}
	for _, c := range r.Cases {
		o := parse(t, string(c.Optimizer))
		if err := o.Check(); err != nil {
			t.Fatal(err)
		}
		follow[float64](t, r, o, c.Last, 1e-13)
		follow[float32](t, r, o, c.Last, 2e-6)
	}
}

// PyTorch has no row-wise Adagrad, but where a row's gradients have one magnitude it is Adagrad.
func TestRowAdagradKeepsTheMeanSquareOfARow(t *testing.T) {
	o, plain := New(RowAdagrad, 0), New(Adagrad, 0)
	w, state, want, wantState := make([]float64, 2), make([]float64, o.StateLen(2)), make([]float64, 2), make([]float64, 2)
	for _, x := range []float64{3, -4} {
		NewStep[float64](o, 1, 1).Apply(Run[float64]{w, state, []float64{x, -x}})
		NewStep[float64](plain, 1, 1).Apply(Run[float64]{want, wantState, []float64{x, -x}})
	}
	if math.Abs(w[0]-want[0])+math.Abs(w[1]-want[1]) > 1e-12 {
		t.Errorf("the row is %v, want %v", w, want)
	}
	clear(w)
	NewStep[float64](o, 1, 1).Apply(Run[float64]{w, state, []float64{2, 12}}) // 25 + (4 + 144) / 2
	if len(state) != 1 || state[0] != 99 || math.Abs(w[1]+12/math.Sqrt(99)) > 1e-9 {
		t.Errorf("the row is %v, and its state %v", w, state)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for _, text := range []string{
		`{"name": "lion"}`, `{"rate": 1}`, `{"name": "sgd", "rate": -1}`, `{"name": "adam", "smoothing": 1}`,
		`{"name": "adam", "epsilon": 0}`, `{"name": "adagrad", "momentum": 0.9}`,
	} {
		if parse(t, text).Check() == nil {
			t.Errorf("%s is taken", text)
		}
	}
	if New(SGD, math.NaN()).Check() == nil {
		t.Error("a rate of NaN is taken")
	}
}

func TestALateGradientGoesAsFarButSooner(t *testing.T) {
	o := Optimizer{Name: SGD, Momentum: 0.9}
	for d, want := range map[Delay][2]float64{ // the first move, and all together
		{}:                      {1, 10},
		{Workers: 1}:            {1, 10},
		{Rounds: 1}:             {1.9, 10},
		{Workers: 4, Pushes: 2}: {1 + 9*(1-math.Pow(0.9, 0.25)), 10},
		{Workers: 2, Pushes: 3}: {5 * (1 - math.Pow(0.9, 3.5)), 5},
	} {
		w, velocity := []float64{0}, []float64{0}
		NewStep[float64](o, 1, 1).Late(d).Apply(Run[float64]{w, velocity, []float64{-1}})
		first := w[0]
		for range 2000 {
			NewStep[float64](o, 1, 1).Late(d).Apply(Run[float64]{w, velocity, []float64{0}})
		}
		if math.Abs(first-want[0]) > 1e-9 || math.Abs(w[0]-want[1]) > 1e-9 {
			t.Errorf("with %+v it moves by %v and in all by %v, want %v", d, first, w[0], want)
		}
	}
}

// On a parabola that is well within the limit of timely steps, four workers in turn swing ever wider without Late.
func TestLateStepsSettleWherePlainOnesSwing(t *testing.T) {
	for d, settles := range map[Delay]bool{{}: false, {Workers: 4, Pushes: 3}: true} {
		w, velocity, pulled := []float64{1}, []float64{0}, [4]float64{1, 1, 1, 1}
		for push := range 1000 {
			NewStep[float64](Optimizer{Name: SGD, Momentum: 0.9}, 1, 0.1).Late(d).Apply(Run[float64]{w, velocity, []float64{pulled[push%4]}})
			pulled[push%4] = w[0]
		}
		if math.Abs(w[0]) < 1e-3 != settles {
			t.Errorf("with %+v it ends at %v", d, w[0])
		}
	}
}
