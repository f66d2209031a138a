package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/plan"
)

func TestMoves(t *testing.T) {
	for o, want := range map[plan.Operation]string{
		plan.Broadcast:     "1.0>*.0",
		plan.AllReduce:     "*.0>*.0",
		plan.Reduce:        "*.0>1.0",
		plan.ReduceScatter: "*.0>0.0 *.1>1.0",
		plan.AllGather:     "0.0>*.0 1.0>*.1",
		plan.AllToAll:      "0.0>0.0 0.1>1.0 1.0>0.1 1.1>1.1",
		plan.Gather:        "0.0>1.0 1.0>1.1",
		plan.Scatter:       "1.0>0.0 1.1>1.0",
	} {
		r := plan.Request{Operation: o, Root: 1, Count: 7}
		var moves []string
		for i := range r.Moves(2) {
			m := r.Move(2, i)
			if moves = append(moves, fmt.Sprintf("%d.%d>%d.%d", m.From, m.SrcBlock, m.To, m.DstBlock)); m.Count != 7 {
				t.Errorf("%v has the move %+v", o, m)
			}
		}
		if got := strings.ReplaceAll(strings.Join(moves, " "), fmt.Sprint(plan.Every), "*"); got != want {
			t.Errorf("%v has the moves %s, want %s", o, got, want)
		}
	}
}
