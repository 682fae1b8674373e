benchmark: [mathvista, mathvision, mathverse, mmmu, mmstar]
