package bridge

import (
	"reflect"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
)

func TestABufferHoldsOnlyAView(t *testing.T) {
	if b := reflect.TypeFor[tutti.Buffer](); b.NumField() != 1 || b.Field(0).Type != reflect.TypeFor[buffer.View]() {
		t.Errorf("%v must have one field, a view", b)
	}
}

func TestReductionsHaveTheEnginesNumbers(t *testing.T) {
	for public, inner := range map[tutti.Op]elem.Op{
		tutti.Sum: elem.Sum, tutti.Prod: elem.Prod, tutti.Min: elem.Min, tutti.Max: elem.Max, tutti.Avg: elem.Avg,
	} {
		if elem.Op(public) != inner {
			t.Errorf("%v is %d in the API, and %d in the engine", inner, public, inner)
		}
	}
}
