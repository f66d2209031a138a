// Package coll lowers the moves that package plan gives a collective to those of a team's kernels. It only computes addresses.
package coll
