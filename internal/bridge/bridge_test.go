package bridge

import (
	"reflect"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/engine"
)

func TestPublicTypesHoldOnlyTheInternalOnes(t *testing.T) {
	for public, inner := range map[reflect.Type]reflect.Type{
		reflect.TypeFor[tutti.Comm]():   reflect.TypeFor[engine.Comm](),
		reflect.TypeFor[tutti.Buffer](): reflect.TypeFor[buffer.View](),
	} {
		if public.NumField() != 1 || public.Field(0).Type != inner {
			t.Errorf("%v must have one field, of type %v", public, inner)
		}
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
