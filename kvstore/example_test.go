package kvstore_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/kvstore"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// workers runs work on n workers in this process, each with its end of one store.
func workers(n int, config kvstore.Config, work func(ctx context.Context, st *kvstore.Store, rank int)) {
	check(tutti.Local(context.Background(), n, func(ctx context.Context, c *tutti.Comm) error {
		st, err := kvstore.Open(ctx, c, config)
		if err != nil {
			return err
		}
		work(ctx, st, c.Rank())
		return st.Close()
	}))
}

// Start this with "tutti run -n 4 --servers 2 -- program". Alone, it is a job of one worker without servers.
func Example() {
	ctx := context.Background()
	c, err := tutti.Join(ctx)
	check(err)
	defer c.Close()
	st, err := kvstore.Open(ctx, c, kvstore.Config{Optimizer: kvstore.SGD(0.5)})
	check(err)
	w := []float32{0}
	check(st.Init(ctx, "w", tutti.Of(w)))
	for range 20 {
		grad := []float32{(w[0] - 3) / float32(c.Size())}
		check(st.PushPull(ctx, "w", tutti.Of(w), tutti.Of(grad)))
	}
	check(st.Close())
	fmt.Printf("%.2f\n", w[0])
	// Output: 3.00
}

func ExampleOpen() {
	check(tutti.Local(context.Background(), 1, func(ctx context.Context, c *tutti.Comm) error {
		_, err := kvstore.Open(ctx, c, kvstore.Config{Mode: kvstore.Async, Optimizer: kvstore.Adam(1e-3)})
		fmt.Println(err)
		return nil
	}))
	// Output: tutti: kvstore.Open: the mode async needs servers; start the job with tutti run --servers 1, or name them in TUTTI_SERVERS
}

func ExampleStore_Close() {
	workers(1, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		check(st.Close())
		fmt.Println(st.Init(ctx, "w", tutti.Of([]float32{0})))
	})
	// Output: tutti: kvstore.Init("w"): the store is closed
}

func ExampleStore_Init() {
	workers(2, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []int32{int32(7 + rank)}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.Pull(ctx, "w", tutti.Of(w)))
		fmt.Println(w)
	})
	// Output:
	// [7]
	// [7]
}

func ExampleStore_InitWith() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		bias := []float32{0}
		check(st.InitWith(ctx, "bias", tutti.Of(bias), kvstore.SGD(0.25)))
		check(st.PushPull(ctx, "bias", tutti.Of(bias), tutti.Of([]float32{1})))
		fmt.Println(bias)
	})
	// Output: [-0.25]
}

func ExampleStore_Push() {
	workers(3, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.Push(ctx, "w", tutti.Of([]float32{1, float32(rank + 1)})))
		check(st.Pull(ctx, "w", tutti.Of(w))) // with no optimizer, the sum
		if rank == 0 {
			fmt.Println(w)
		}
	})
	// Output: [3 6]
}

func ExampleStore_Pull() {
	workers(1, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		dst := make([]float32, 2)
		check(st.Pull(ctx, "w", tutti.Of(dst)))
		fmt.Println(dst)
	})
	// Output: [10 20]
}

func ExampleStore_PushPull() {
	workers(2, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.PushPull(ctx, "w", tutti.Of(w), tutti.Of([]float32{1, 2})))
		if rank == 0 {
			fmt.Println(w)
		}
	})
	// Output: [8 16]
}

func ExampleStore_InitTable() {
	workers(1, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		check(st.InitTable(ctx, "words", kvstore.Table{Width: 3, Seed: 1, Normal: 2, Optimizer: kvstore.RowAdagrad(0.1)}))
		row := make([]float32, 3)
		check(st.PullRows(ctx, "words", []uint64{7}, tutti.Of(row)))
		fmt.Printf("%.2f\n", row)
	})
	// Output: [0.57 -1.22 -2.29]
}

func ExampleStore_PushRows() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		check(st.InitTable(ctx, "words", kvstore.Table{Width: 2}))
		check(st.PushRows(ctx, "words", []uint64{9, 5, 9}, tutti.Of([]float32{1, 1, 2, 2, 3, 3})))
		rows := make([]float32, 4)
		check(st.PullRows(ctx, "words", []uint64{5, 9}, tutti.Of(rows)))
		fmt.Println(rows)
	})
	// Output: [-2 -2 -4 -4]
}

func ExampleStore_PullRows() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		check(st.InitTable(ctx, "words", kvstore.Table{Width: 2}))
		rows := make([]float32, 4)
		check(st.PullRows(ctx, "words", []uint64{1 << 60, 5}, tutti.Of(rows)))
		stats, err := st.Stats(ctx)
		check(err)
		fmt.Println(rows, stats.Rows)
	})
	// Output: [0 0 0 0] 2
}

func ExampleStore_PeekRows() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		check(st.InitTable(ctx, "words", kvstore.Table{Width: 2}))
		rows := make([]float32, 4)
		check(st.PeekRows(ctx, "words", []uint64{1 << 60, 5}, tutti.Of(rows)))
		stats, err := st.Stats(ctx)
		check(err)
		fmt.Println(rows, stats.Rows)
	})
	// Output: [0 0 0 0] 0
}

func ExampleStore_Start() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.InitTable(ctx, "words", kvstore.Table{Width: 2}))
		row := make([]float32, 2)
		pending := st.Start(ctx,
			kvstore.Op{Key: "w", Push: tutti.Of([]float32{1, 2}), Pull: tutti.Of(w)},
			kvstore.Op{Key: "words", IDs: []uint64{5}, Pull: tutti.Of(row), Priority: 1})
		// Compute something else here.
		check(pending.Wait())
		fmt.Println(w, row)
	})
	// Output: [9 18] [0 0]
}

func ExamplePending_Done() {
	workers(1, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		pending := st.Start(ctx, kvstore.Op{Key: "w", Pull: tutti.Of(w)})
		<-pending.Done() // or in a select
		fmt.Println(pending.Wait(), w)
	})
	// Output: <nil> [10 20]
}

func ExamplePending_Wait() {
	workers(1, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		fmt.Println(st.Start(ctx, kvstore.Op{Key: "v", Push: tutti.Of([]float32{1})}).Wait())
	})
	// Output: tutti: kvstore.Start("v"): there is no such key; Init it first
}

func ExampleStore_SetRate() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.SetRate(0.5))
		check(st.PushPull(ctx, "w", tutti.Of(w), tutti.Of([]float32{1, 2})))
		fmt.Println(w)
	})
	// Output: [9.5 19]
}

func ExampleStore_Step() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		check(st.Push(ctx, "w", tutti.Of(w)))
		fmt.Println(st.Step("w"))
	})
	// Output: 1 <nil>
}

func ExampleStore_Checkpoint() {
	folder, err := os.MkdirTemp("", "saved")
	check(err)
	defer os.RemoveAll(folder)
	for range 2 { // the second run resumes the first
		workers(1, kvstore.Config{Optimizer: kvstore.SGD(1), Checkpoints: folder}, func(ctx context.Context, st *kvstore.Store, rank int) {
			w := []float32{10, 20}
			check(st.Init(ctx, "w", tutti.Of(w)))
			check(st.PushPull(ctx, "w", tutti.Of(w), tutti.Of([]float32{1, 2})))
			check(st.Checkpoint(ctx))
			fmt.Println(w)
		})
	}
	// Output:
	// [9 18]
	// [8 16]
}

func ExampleStore_Lost() {
	workers(1, kvstore.Config{Optimizer: kvstore.SGD(1)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		for _, l := range st.Lost() {
			fmt.Printf("server %d has lost steps %d to %d of %s\n", l.Server, l.First, l.Last, l.Key)
		}
		fmt.Println(len(st.Lost()), "losses")
	})
	// Output: 0 losses
}

func ExampleStore_Stats() {
	workers(1, kvstore.Config{Optimizer: kvstore.Adam(1e-3)}, func(ctx context.Context, st *kvstore.Store, rank int) {
		w := []float32{10, 20}
		check(st.Init(ctx, "w", tutti.Of(w)))
		stats, err := st.Stats(ctx, "w")
		check(err)
		fmt.Printf("%+v\n", stats)
	})
	// Output: {Rows:0 Bytes:24 Dropped:0}
}

func ExampleStore_Publish() {
	workers(2, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		if rank == 0 {
			check(st.Publish(ctx, "greeting", []byte("hello")))
		}
		blob, err := st.WaitFor(ctx, "greeting")
		check(err)
		fmt.Printf("%s\n", blob)
	})
	// Output:
	// hello
	// hello
}

func ExampleStore_WaitFor() {
	workers(2, kvstore.Config{}, func(ctx context.Context, st *kvstore.Store, rank int) {
		if rank == 0 {
			_, err := st.WaitFor(ctx, "greeting")
			fmt.Println(err)
		}
	})
	// Output: tutti: kvstore.WaitFor("greeting"): all other workers have closed the store without publishing it
}

func ExampleOptimizer() {
	sgd := kvstore.SGD(0.1)
	sgd.Momentum, sgd.Clip = 0.9, 2
	for _, o := range []kvstore.Optimizer{
		sgd, kvstore.Adagrad(0.1), kvstore.RowAdagrad(0.1), kvstore.Adadelta(1), kvstore.RMSprop(0.1),
		kvstore.Adam(0.1), kvstore.AdamW(0.1), kvstore.Adamax(0.1),
	} {
		workers(1, kvstore.Config{Optimizer: o}, func(ctx context.Context, st *kvstore.Store, rank int) {
			ids, row := []uint64{5}, []float32{3, -4}
			check(st.InitTable(ctx, "words", kvstore.Table{Width: 2}))
			check(st.PushRows(ctx, "words", ids, tutti.Of(row)))
			check(st.PullRows(ctx, "words", ids, tutti.Of(row)))
			fmt.Printf("%s %.3f\n", o.Name, row)
		})
	}
	// Output:
	// sgd [-0.200 0.200]
	// adagrad [-0.100 0.100]
	// row-adagrad [-0.085 0.113]
	// adadelta [-0.003 0.003]
	// rmsprop [-1.000 1.000]
	// adam [-0.100 0.100]
	// adamw [-0.100 0.100]
	// adamax [-0.100 0.100]
}
