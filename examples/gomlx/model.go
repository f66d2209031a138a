package main

import (
	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	"github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/layers"
	"github.com/gomlx/gomlx/pkg/ml/layers/activations"
	"github.com/gomlx/gomlx/pkg/ml/train"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"

	"github.com/tutti/tutti/examples/internal/dataset"
)

// A model is plain GoMLX, and knows nothing of ranks. A step of training is split into two graphs,
// so that the gradients can be averaged in between.
type model struct {
	variables                        *context.Context
	differentiate, optimize, predict *context.Exec
}

func logits(ctx *context.Context, images *graph.Node) *graph.Node {
	hidden := activations.Relu(layers.DenseWithBias(ctx.In("hidden"), images, 32))
	return layers.DenseWithBias(ctx.In("output"), hidden, dataset.Classes)
}

// newModel returns a model with random weights.
func newModel() (*model, error) {
	backend, err := simplego.New("")
	if err != nil {
		return nil, err
	}
	ctx := context.New().Checked(false) // several graphs share the variables
	adam := optimizers.Adam().LearningRate(0.004).Done().(train.OptimizeWithGradients)
	m := &model{variables: ctx}
	m.differentiate = context.MustNewExec(backend, ctx, func(ctx *context.Context, images, labels *graph.Node) []*graph.Node {
		loss := graph.ReduceAllMean(losses.SparseCategoricalCrossEntropyLogits([]*graph.Node{labels}, []*graph.Node{logits(ctx, images)}))
		return append([]*graph.Node{loss}, ctx.BuildTrainableVariablesGradientsGraph(loss)...)
	})
	m.optimize = context.MustNewExec(backend, ctx, func(ctx *context.Context, gradients []*graph.Node) {
		for _, v := range m.trainable() {
			v.ValueGraph(gradients[0].Graph()) // an optimizer updates only what its graph uses
		}
		adam.UpdateGraphWithGradients(ctx, gradients, dtypes.Float32)
	})
	m.predict = context.MustNewExec(backend, ctx, func(ctx *context.Context, images *graph.Node) *graph.Node {
		return graph.ArgMax(logits(ctx, images), 1, dtypes.Int32)
	})

	// GoMLX makes variables on first use.
	_, err = m.predict.Exec(tensors.FromFlatDataAndDimensions(make([]float32, dataset.Pixels), 1, dataset.Pixels))
	return m, err
}

func (m *model) trainable() (list []*context.Variable) {
	for v := range m.variables.IterVariables() {
		if v.Trainable {
			list = append(list, v)
		}
	}
	return list
}

// weights returns the model's own tensors, which are valid until the next update.
func (m *model) weights() (list []*tensors.Tensor) {
	for _, v := range m.trainable() {
		list = append(list, v.MustValue())
	}
	return list
}

// lossAndGradients returns the mean loss on some items of set, and then its gradients.
func (m *model) lossAndGradients(set dataset.Set, items []int) ([]*tensors.Tensor, error) {
	images, labels := batch(set, items)
	defer images.MustFinalizeAll()
	return m.differentiate.Exec(images, tensors.FromFlatDataAndDimensions(labels, len(items), 1))
}

func (m *model) update(gradients []*tensors.Tensor) error {
	_, err := m.optimize.Exec(gradients)
	return err
}

// correct returns how many of some items of set the model labels correctly.
func (m *model) correct(set dataset.Set, items []int) (count int, err error) {
	if len(items) == 0 {
		return 0, nil
	}
	images, labels := batch(set, items)
	guesses, err := m.predict.Exec1(images)
	if err != nil {
		return 0, err
	}
	for i, guess := range tensors.MustCopyFlatData[int32](guesses) {
		if guess == labels[i] {
			count++
		}
	}
	return count, nil
}

func batch(set dataset.Set, items []int) (images *tensors.Tensor, labels []int32) {
	values := make([]float32, 0, len(items)*dataset.Pixels)
	for _, item := range items {
		pixels, label := set.Item(item)
		for _, x := range pixels {
			values = append(values, float32(x)/255)
		}
		labels = append(labels, int32(label))
	}
	return tensors.FromFlatDataAndDimensions(values, len(items), dataset.Pixels), labels
}
