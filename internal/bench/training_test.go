package bench

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/tutti/tutti"
)

// train runs fn on each of two ranks.
func train(t *testing.T, operation string, size Size, fn func(context.Context, *Training) error) {
	t.Helper()
	err := tutti.Local(t.Context(), 2, func(ctx context.Context, c *tutti.Comm) error {
		training, err := NewTraining(c, &goMemory{}, brief(operation), size)
		if err != nil {
			return err
		}
		return errors.Join(fn(ctx, training), training.Close())
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestTrainingVariesItsLengths(t *testing.T) {
	for size, want := range map[Size][]int{8: {4, 1, 6, 2, 7, 3, 5}, KiB: {256, 208, 288, 224, 304, 240, 272}} {
		train(t, "all_reduce", size, func(_ context.Context, training *Training) error {
			var got []int
			for _, w := range training.workloads {
				got = append(got, w.src.Len())
			}
			if !slices.Equal(got, want) {
				t.Errorf("%v has lengths %v, want %v", size, got, want)
			}
			return nil
		})
	}
}

func TestTrainingPassesItsCheck(t *testing.T) {
	for _, op := range operations {
		for _, size := range []Size{8, 24 * KiB} {
			train(t, op.name, size, func(ctx context.Context, training *Training) error {
				b, err := training.Batch(ctx, 2)
				if b.Wrong != 0 {
					t.Errorf("%v of %v has %d wrong values", op, size, b.Wrong)
				}
				return err
			})
		}
	}
}

func TestTrainingChecksEveryResult(t *testing.T) {
	train(t, "all_reduce", KiB, func(ctx context.Context, training *Training) error {
		w := training.workloads[2]
		call := w.operation.call
		w.replaceCall(func(ctx context.Context, w *Workload) error {
			if w.phase == 3 { // neither the first call on this buffer nor the last
				return nil
			}
			return call(ctx, w)
		})
		b, err := training.Batch(ctx, 2)
		if b.Wrong < w.count*9/10 {
			t.Errorf("a call that did nothing left only %d of %d values wrong", b.Wrong, w.count)
		}
		return err
	})
}
